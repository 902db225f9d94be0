"""The dtype and device that a model mostly lives on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from stillsame.backends.torch import private


@dataclass(frozen=True)
class Placement:
    dtype: torch.dtype | None
    device: torch.device | None

    @classmethod
    def of(cls, modules: Iterable[nn.Module]) -> Placement:
        held = [private.registered(module) for module in modules]
        parameters = [t for parameters, _, _ in held for t in parameters.values() if t is not None]
        tensors = parameters or [t for _, buffers, _ in held for t in buffers.values() if t is not None]
        dtypes: Counter[torch.dtype] = Counter()
        devices: Counter[torch.device] = Counter()
        for tensor in tensors:
            size = 1 if nn.parameter.is_lazy(tensor) else tensor.numel()
            devices[tensor.device] += size
            if tensor.is_floating_point() and tensor.dtype.itemsize > 1:
                dtypes[tensor.dtype] += size
        return cls(
            max(dtypes, key=dtypes.__getitem__, default=None),
            max(devices, key=devices.__getitem__, default=None),
        )

    def taking(self, tensor: torch.Tensor, made_for: Placement) -> torch.Tensor:
        """Convert a tensor that suits another model, so that it suits this one."""
        dtype = self.dtype if tensor.dtype == made_for.dtype else None
        return tensor.to(device=self.device if tensor.device == made_for.device else None, dtype=dtype)
