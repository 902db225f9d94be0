"""Back ends run and record models. Each is imported only when it is needed."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from stillsame.backends.protocol import Subject
from stillsame.errors import UsageError


def subject_for(model: object, name: str, reset: Callable[[Any], object] | None = None) -> Subject:
    if isinstance(model, str | PurePath):
        raise UsageError(
            f"{name} is the path {str(model)!r}, but exported files cannot be read yet. "
            "Load the model and pass it."
        )
    if isinstance(model, type):
        raise UsageError(f"{name} is the class {model.__name__}. Pass an instance: {model.__name__}(...).")
    if not callable(model):
        raise UsageError(f"{name} is a {type(model).__name__}. Pass a torch.nn.Module or another callable.")
    from stillsame.backends.torch.subject import TorchSubject

    return TorchSubject.of(model, reset)
