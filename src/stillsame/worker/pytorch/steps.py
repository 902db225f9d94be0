"""Notes the operators that a run calls, with their arguments and without their values."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def watching(note: Callable[[str, dict[str, Any], bool], None]) -> AbstractContextManager[Any]:
    """`note` gets each one's name and arguments, and whether it is a view. Before torch 2, none is seen."""
    if int(torch.__version__.partition(".")[0]) < 2:
        return nullcontext()
    base = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Watching(base):  # type: ignore[misc, valid-type]
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or torch would import its compiler to guard the method below

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if hasattr(func, "_schema"):
                named = {**dict(zip((x.name for x in func._schema.arguments), args)), **(kwargs or {})}
                described = {name: _described(value) for name, value in named.items()}
                note(func.__name__.partition(".")[0], described, getattr(func, "is_view", False))
            return func(*args, **(kwargs or {}))

    return Watching()


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {"shape": [] if value.is_nested else list(value.shape)}
    if isinstance(value, (list, tuple)):
        return [_described(item) for item in value]
    return value if isinstance(value, (int, float, str)) else None
