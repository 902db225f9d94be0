"""DTensors, seen from one rank. Nothing here imports them: they count once the user has."""

from __future__ import annotations

import sys
from typing import Any

import torch

from stillsame.backends.torch.private import is_collective, is_sharded, local, pieces
from stillsame.core.pieces import Spot

__all__ = [
    "gathered",
    "is_collective",
    "is_fully_sharded",
    "is_sharded",
    "local",
    "overwrite",
    "sharded_like",
    "spot_of",
]


def is_fully_sharded(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def gathered(tensor: Any) -> torch.Tensor:
    """The whole tensor. Every rank must ask for it."""
    return local(tensor.detach().full_tensor() if is_sharded(tensor) else tensor)


def spot_of(tensor: Any) -> Spot | None:
    """None where the pieces are neither laid side by side nor added up."""
    mesh = tensor.device_mesh
    here, weight, line = mesh.get_coordinate(), None, list[Any]()
    for axis, placement in enumerate(tensor.placements):
        line.append(here[axis] if placement.is_replicate() else slice(None))
        if placement.is_partial():
            if type(placement).__name__ != "Partial" or placement.reduce_op not in ("sum", "avg"):
                return None
            weight = (weight or 1.0) / (mesh.size(axis) if placement.reduce_op == "avg" else 1)
    indices = []
    for axis, length in enumerate(tensor.shape):
        shape = [length if other == axis else 1 for other in range(tensor.ndim)]
        places = torch.arange(length, device="cpu").reshape(shape)
        indices.append(_own(places, tensor, axis).flatten().numpy())
    team = tuple(sorted(mesh.mesh[tuple(line)].flatten().tolist()))
    return Spot(tuple(tensor.shape), tuple(indices), team, weight)


def _own(whole: torch.Tensor, like: Any, only_axis: int | None = None) -> torch.Tensor:
    mesh = like.device_mesh
    for axis, (placement, here) in enumerate(zip(like.placements, mesh.get_coordinate(), strict=True)):
        if hasattr(placement, "dim") and only_axis in (None, placement.dim):
            whole = pieces(whole, placement, mesh.size(axis))[here]
    return whole


def sharded_like(whole: torch.Tensor, like: Any, *, summed: bool = False) -> torch.Tensor:
    """These values, laid out as `like` is. With `summed`, a sum that `like` still owes is taken as done."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh, own = like.device_mesh, _own(whole, like).contiguous()
    placements = [Replicate() if summed and p.is_partial() else p for p in like.placements]
    for placement, here in zip(placements, mesh.get_coordinate(), strict=True):
        if placement.is_partial("sum") and here:
            own = torch.zeros_like(own)
    stride = whole.contiguous().stride()
    return DTensor.from_local(own, mesh, placements, shape=whole.shape, stride=stride)


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """In place, since FSDP keeps its own references to the shards."""
    if values.shape == tensor.shape:
        local(tensor).data.copy_(local(values) if is_sharded(values) else _own(values, tensor))
