"""Which back end runs a model or opens a file. A new one is an entry in `MODELS` or `FILES`.

A file format needs one line, as in `FileBackend.for_suffix(".net", "package.module:NetRunner")`, and a
runner, of which `adapters.OutputsOnly` is the smallest.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from stillsame.backends import formats
from stillsame.backends.formats import ModelFile
from stillsame.core.capabilities.decoding import Decoder, Request
from stillsame.core.runner import Runner
from stillsame.errors import UsageError, users_mistake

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
    open: Callable[[Path, bool], Opened]
    """Given the path, and whether the user allows unpickling."""
    suffixes: tuple[str, ...] = ()
    """Those that its files usually have."""

    @classmethod
    def for_suffix(cls, suffix: str, runner: str) -> FileBackend:
        """`runner` is "module:name" of what makes a runner from a path. It is imported on first use."""

        def open_runner(path: Path, trust_pickle: bool) -> Opened:
            with users_mistake(f"Opening {path}", "Check that the file is whole, and its runtime installed."):
                return Opened(pkgutil.resolve_name(runner)(path))

        return cls(lambda file: file.path.suffix.lower() == suffix, open_runner, (suffix,))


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


def _open_onnx(path: Path, trust_pickle: bool) -> Opened:
    from stillsame.backends.runtimes.onnx import open_onnx

    graph = open_onnx(path)
    return Opened(graph, graph.input_shapes)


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
    FileBackend(formats.is_onnx, _open_onnx, (".onnx",)),
]


def runner_for(model: object, name: str, reset: Reset = None) -> Runner:
    """`reset` is for live models: it is not called with a file or an exported program."""
    if isinstance(model, RemoteModel):
        return model.runner
    require_torch_basics()  # the other frameworks' back ends use them too
    if isinstance(model, str | PurePath):
        model = open_file(Path(model))
    if isinstance(model, Opened):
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


def open_file(path: Path, *, trust_pickle: bool = False) -> Opened:
    return backend_for(path).open(path, trust_pickle)


def require_torch_basics() -> None:
    from stillsame.backends.torch import private

    private.require_basics()
