"""The insides of DTensors. Nothing here imports them: they count once the user has."""

from __future__ import annotations

import sys
from typing import Any

import torch

_COLLECTIVES = frozenset({"c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"})


def is_sharded(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_collective(operator: Any) -> bool:
    return getattr(operator, "namespace", None) in _COLLECTIVES


def local(tensor: Any) -> torch.Tensor:
    """The plain tensor that this rank holds, sharing its memory."""
    if type(tensor) is not torch.Tensor:
        tensor = tensor._local_tensor if is_sharded(tensor) else tensor
        collectives = sys.modules.get("torch.distributed._functional_collectives")
        pending: bool = isinstance(tensor, getattr(collectives, "AsyncCollectiveTensor", ()))
        if pending:
            tensor = tensor.trigger_wait()
    plain: torch.Tensor = tensor
    return plain


def pieces(whole: torch.Tensor, placement: Any, ranks: int) -> list[torch.Tensor]:
    split: list[torch.Tensor] = placement._split_tensor(whole, ranks, with_padding=False)[0]
    return split
