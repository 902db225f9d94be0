"""The dtype and device that a model mostly lives on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.state import device_maps


def has_float64(device: torch.device) -> bool:
    """MPS has none."""
    if device.type in ("cpu", "cuda", "meta"):
        return True
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


@dataclass(frozen=True)
class Placement:
    dtype: torch.dtype | None
    device: torch.device | None
    first_device: torch.device | None = None
    """Of its first layer, and so of its inputs."""

    @classmethod
    def of(cls, modules: Iterable[nn.Module]) -> Placement:
        modules = list(modules)
        offloaded = device_maps.offloaded(modules)
        held = [(id(module), *private.registered(module)[:2]) for module in modules]
        parameters = [((m, name), t) for m, own, _ in held for name, t in own.items() if t is not None]
        buffers = [((m, name), t) for m, _, own in held for name, t in own.items() if t is not None]
        dtypes: Counter[torch.dtype] = Counter()
        devices: Counter[torch.device] = Counter()
        for key, tensor in parameters or buffers:
            size = 1 if nn.parameter.is_lazy(tensor) else tensor.numel()
            devices[offloaded.get(key, tensor).device] += size
            if tensor.is_floating_point() and tensor.dtype.itemsize > 1:
                dtypes[tensor.dtype] += size
        return cls(
            max(dtypes, key=dtypes.__getitem__, default=None),
            max(devices, key=devices.__getitem__, default=None),
            next(iter(devices), None),
        )

    def taking(self, tensor: torch.Tensor, made_for: Placement) -> torch.Tensor:
        """Convert a tensor that suits another model, so that it suits this one."""
        dtype = self.dtype if tensor.dtype == made_for.dtype else None
        moves = tensor.device in (made_for.device, made_for.first_device)
        return tensor.to(device=self.first_device if moves else None, dtype=dtype)
