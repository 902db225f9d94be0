"""Tells which inputs do not match a model's weights, and makes copies that do."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from stillsame.backends.torch.state.placement import Placement
from stillsame.backends.torch.summary.watch import held_in


@dataclass(frozen=True)
class Fit:
    """A model that is split over devices or dtypes may take its inputs in any of them."""

    usual: Placement
    dtypes: frozenset[torch.dtype]
    devices: frozenset[torch.device]

    @classmethod
    def of(cls, modules: dict[str, nn.Module]) -> Fit:
        held = held_in(modules).values()
        # Not buffers, if there are weights: a float32 table is common in a half-precision model.
        weights = [tensor for tensor in held if isinstance(tensor, nn.Parameter)] or held
        return cls(
            Placement.of(modules.values()),
            frozenset(tensor.dtype.to_real() for tensor in weights),
            frozenset(tensor.device for tensor in weights),
        )

    def other_dtype(self, tensor: torch.Tensor) -> bool:
        comparable = self.usual.dtype is not None and tensor.is_floating_point() and tensor.ndim > 0
        return comparable and tensor.dtype not in self.dtypes

    def other_device(self, tensor: torch.Tensor, inputs: list[torch.Tensor]) -> bool:
        if not self.devices or tensor.device in self.devices:
            return False
        # Scalars may stay on the CPU, and so may lengths beside inputs that are in the right place.
        like_lengths = tensor.ndim == 1 and not tensor.is_floating_point()
        beside_others = like_lengths and any(other.device in self.devices for other in inputs)
        return not (tensor.is_cpu and (tensor.ndim == 0 or beside_others))

    def dtype_for(self, tensor: torch.Tensor) -> torch.dtype:
        return self.usual.dtype if self.usual.dtype and self.other_dtype(tensor) else tensor.dtype
