"""Back ends run and record models. Each is imported only when it is needed."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from stillsame.backends.formats import format_of
from stillsame.backends.protocol import Subject
from stillsame.errors import UsageError


@dataclass(frozen=True)
class Opened:
    """An exported file that is already open, so that a command reads it once."""

    subject: Subject
    input_shapes: dict[str, list[int | None] | None]
    """By name, for the inputs that it needs. None stands for a size or a shape that is not fixed."""
    module: Any = None
    """The PyTorch module or Keras model, unless it is an ONNX file."""


class Elsewhere:
    """Stands for a model in another interpreter."""

    subject: Subject


def subject_for(model: object, name: str, reset: Callable[[Any], object] | None = None) -> Subject:
    """`reset` is for live models: it is not called with a file or an exported program."""
    if isinstance(model, Elsewhere):
        return model.subject
    require_torch_basics()  # the other frameworks' back ends use them too
    if isinstance(model, str | PurePath):
        model = open_file(Path(model))
    if isinstance(model, Opened):
        return model.subject
    if isinstance(model, getattr(sys.modules.get("torch.export"), "ExportedProgram", ())):
        from stillsame.backends.torch.files import of_program

        return of_program(model)
    if isinstance(model, type):
        raise UsageError(f"{name} is the class {model.__name__}. Pass an instance: {model.__name__}(...).")
    if "jax" in sys.modules or "keras" in sys.modules:  # a library counts once the user has imported it
        from stillsame.backends.across import subject_among_frameworks

        if (subject := subject_among_frameworks(model, reset)) is not None:
            return subject
    if not callable(model):
        raise UsageError(
            f"{name} is a {type(model).__name__}. "
            "Pass a torch.nn.Module, a Flax or Keras model, another callable, or the path of a model's file."
        )
    from stillsame.backends.torch.subject import TorchSubject

    return TorchSubject.of(model, reset)


def require_torch_basics() -> None:
    from stillsame.backends.torch import private

    private.require_basics()


def open_file(path: Path, *, trust_pickle: bool = False) -> Opened:
    file_format = format_of(path)
    if file_format == "onnx":
        from stillsame.backends.onnx import open_onnx

        graph = open_onnx(path)
        return Opened(graph, graph.input_shapes)
    if file_format == "keras":
        from stillsame.backends.keras import open_keras
        from stillsame.backends.layered.subject import LayeredSubject

        model = open_keras(path, trust_pickle=trust_pickle)
        return Opened(LayeredSubject(model), {}, model.given)
    from stillsame.backends.torch import files

    subject = files.open_program(path, trust_pickle) if file_format == "pt2" else files.open_script(path)
    return Opened(subject, subject.input_shapes, subject.model)
