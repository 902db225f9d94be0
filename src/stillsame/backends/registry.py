"""Which back end runs a model or opens a file. A new one is an entry in `MODELS` or `FILES`.

A runtime is a folder in `runtimes/`, with a line in `FILES` and one in `RUNTIME_OBJECTS`. For a format with
no signature, `FileBackend.for_suffix(".net", "package.module:NetRunner")` takes any runner, of which
`adapters.OutputsOnly` is the smallest.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from stillsame.backends import formats
from stillsame.backends.formats import ModelFile
from stillsame.core.capabilities.decoding import Decoder, Request
from stillsame.core.runner import Runner
from stillsame.errors import UsageError, users_mistake
from stillsame.wording import listing

Reset = Callable[[Any], object] | None


@dataclass(frozen=True)
class Opened:
    """An exported file that is already open, so that a command reads it once."""

    runner: Runner
    input_shapes: dict[str, list[int | None] | None] = field(default_factory=dict)
    """By name, for the inputs that it needs. None stands for a size or a shape that is not fixed."""
    module: Any = None
    """The PyTorch module or Keras model, if the file holds one."""


class RemoteModel:
    """A proxy for a model in another interpreter."""

    runner: Runner


class FileBackend(NamedTuple):
    recognises: Callable[[ModelFile], bool]
    """With no framework loaded."""
    open: Callable[..., Opened]
    """Given the path, whether the user allows unpickling, and the target's arguments by name."""
    suffixes: tuple[str, ...] = ()
    """Those that its files usually have."""
    arguments: tuple[str, ...] = ()
    """The names of those that it takes."""

    @classmethod
    def for_runtime(
        cls, folder: str, recognises: Callable[[ModelFile], bool], suffix: str, *arguments: str
    ) -> FileBackend:
        def open_graph(path: Path, trust_pickle: bool, **given: object) -> Opened:
            graph = _runtime(folder).open_file(path, **{name: str(value) for name, value in given.items()})
            return Opened(graph, graph.input_shapes)

        return cls(recognises, open_graph, (suffix,), arguments)

    @classmethod
    def for_suffix(cls, suffix: str, runner: str) -> FileBackend:
        """`runner` is "module:name" of what makes a runner from a path. It is imported on first use."""

        def open_runner(path: Path, trust_pickle: bool) -> Opened:
            with users_mistake(f"Opening {path}", "Check that the file is whole, and its runtime installed."):
                return Opened(pkgutil.resolve_name(runner)(path))

        return cls(lambda file: file.path.suffix.lower() == suffix, open_runner, (suffix,))


def _runtime(folder: str) -> Any:
    return pkgutil.resolve_name(f"stillsame.backends.runtimes.{folder}")


def runtime_of(model: object) -> str | None:
    """The folder of the runtime whose object it is. Classes go by name, so that nothing is imported."""
    names = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(model).__mro__}
    return next((folder for folder, known in RUNTIME_OBJECTS.items() if not names.isdisjoint(known)), None)


def open_object(model: object) -> Opened | None:
    """None unless it is a runtime's own object, such as a session."""
    if (folder := runtime_of(model)) is None:
        return None
    graph = _runtime(folder).of_object(model)
    return Opened(graph, graph.input_shapes)


def _exported_program(model: object, reset: Reset) -> Runner | None:
    if not isinstance(model, getattr(sys.modules.get("torch.export"), "ExportedProgram", ())):
        return None
    from stillsame.backends.torch.files import of_program

    return of_program(model)


def _jax_or_keras(model: object, reset: Reset) -> Runner | None:
    if "jax" not in sys.modules and "keras" not in sys.modules:  # a library counts once it is imported
        return None
    from stillsame.backends.jax_keras.across import runner_among_frameworks

    return runner_among_frameworks(model, reset)


def _torch(model: object, reset: Reset) -> Runner | None:
    from stillsame.backends.torch.runner import TorchRunner

    return TorchRunner.of(model, reset) if callable(model) else None


def _open_keras(path: Path, trust_pickle: bool) -> Opened:
    from stillsame.backends.jax_keras.keras import open_keras
    from stillsame.backends.jax_keras.runner import LayeredRunner

    model = open_keras(path, trust_pickle=trust_pickle)
    return Opened(LayeredRunner(model), {}, model.given)


def _open_program(path: Path, trust_pickle: bool) -> Opened:
    from stillsame.backends.torch.files import open_program

    runner = open_program(path, trust_pickle)
    return Opened(runner, runner.input_shapes, runner.model)


def _open_script(path: Path, trust_pickle: bool) -> Opened:
    from stillsame.backends.torch.files import open_script

    runner = open_script(path)
    return Opened(runner, runner.input_shapes, runner.model)


# Each gives None for a model that is not its own. The last takes any callable.
MODELS: list[Callable[[object, Reset], Runner | None]] = [_exported_program, _jax_or_keras, _torch]
FILES = [
    FileBackend(formats.is_program, _open_program, (".pt2",)),
    FileBackend(formats.is_keras, _open_keras, (".keras",)),
    FileBackend(formats.is_torchscript, _open_script, (".pt", ".pth", ".ts", ".torchscript", ".jit")),
    FileBackend.for_runtime("onnx", formats.is_onnx, ".onnx", "provider"),
    FileBackend.for_runtime("openvino", formats.is_openvino, ".xml", "execution_mode"),
    FileBackend.for_runtime("litert", formats.is_litert, ".tflite"),
    FileBackend.for_runtime("executorch", formats.is_executorch, ".pte", "method"),
]
RUNTIME_OBJECTS = {
    "onnx": ("onnxruntime.InferenceSession",),
    "openvino": ("openvino.Model", "openvino.CompiledModel"),
    "litert": ("ai_edge_litert.Interpreter", "ai_edge_litert.CompiledModel", "litert_torch.LiteRTModel"),
    "executorch": ("executorch.Program", "executorch.Method", "executorch.ExecutorchProgramManager"),
}


def runner_for(model: object, name: str, reset: Reset = None) -> Runner:
    """`reset` is for live models: it is not called with a file or an exported program."""
    if isinstance(model, RemoteModel):
        return model.runner
    require_torch_basics()  # the other frameworks' back ends use them too
    if isinstance(model, str | PurePath):
        model = open_file(Path(model))
    if isinstance(model := open_object(model) or model, Opened):
        return model.runner
    if isinstance(model, type):
        raise UsageError(f"{name} is the class {model.__name__}. Pass an instance: {model.__name__}(...).")
    for backend in MODELS:
        if (runner := backend(model, reset)) is not None:
            return runner
    raise UsageError(
        f"{name} is a {type(model).__name__}. "
        "Pass a torch.nn.Module, a Flax or Keras model, another callable, or the path of a model's file."
    )


@contextmanager
def running(model: object, name: str, reset: Reset = None) -> Iterator[Runner]:
    """`runner_for`, closed afterwards unless the caller opened it and may use it again."""
    runner = runner_for(model, name, reset)
    if isinstance(model, Opened | RemoteModel):
        yield runner
    else:
        with closing(runner):
            yield runner


def decoder_for(request: Request) -> AbstractContextManager[Decoder]:
    """All that happens to the model and the random generators is undone at the end."""
    if isinstance(request.model, RemoteModel):
        from stillsame.backends.remote.decoder import RemoteDecoder

        return nullcontext(RemoteDecoder(request))
    from stillsame.backends.torch.decoding import open_decoder

    return open_decoder(request)


def backend_for(path: Path) -> FileBackend:
    file = ModelFile(path)
    backends = [backend for backend in FILES if backend.recognises(file)]
    if not backends:
        raise formats.refusal(file)
    # Content can mislead: an ONNX file has no signature but its first byte.
    return next((backend for backend in backends if path.suffix.lower() in backend.suffixes), backends[0])


def has_model_suffix(name: str) -> bool:
    return any(name.lower().endswith(backend.suffixes) for backend in FILES)


def require_arguments(path: Path, names: Iterable[str]) -> None:
    known = backend_for(path).arguments
    for name in (name for name in names if name not in known):
        if not known:
            raise UsageError(
                f"{path} is an exported file, which takes no arguments but precision=. Leave out {name}."
            )
        raise UsageError(f"{path} takes no argument named {name}. It takes {listing([*known, 'precision'])}.")


def open_file(
    path: Path, *, trust_pickle: bool = False, arguments: Mapping[str, object] | None = None
) -> Opened:
    require_arguments(path, arguments or {})
    return backend_for(path).open(path, trust_pickle, **(arguments or {}))


def require_torch_basics() -> None:
    from stillsame.backends.torch import private

    private.require_basics()
