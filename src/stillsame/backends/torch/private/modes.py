"""Modes that see each operator, and ways out of all modes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:  # subclasses can still be defined, and the probe keeps them from being used
    TorchDispatchMode = object  # type: ignore[assignment,misc]


class OperatorMode(TorchDispatchMode):
    """Sees each operator just before its kernel runs."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


class WatchingMode(OperatorMode):
    """One that may be on during a native run."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile would quietly run eager code under this mode


class UncompiledMode(OperatorMode):
    """For runs with compilation turned off."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # shielding it from the compiler would import the compiler, which takes seconds


def without_functions() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


@contextmanager
def without_modes() -> Iterator[None]:
    """For our own work on tensors in the middle of a watched run."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        yield


@contextmanager
def probing() -> Iterator[torch.Tensor]:
    """Gives a plain tensor to try things on, out of reach of whatever modes the caller has on."""
    with without_modes(), torch.inference_mode(False):
        yield torch.zeros(2, dtype=torch.float32, device="cpu")
