"""Remembers which device each tensor is supposed to be on."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from stillsame.backends.torch.private import SIMULATION, memory_of
from stillsame.core.strays import Origin


@dataclass(frozen=True)
class Tag:
    on_device: bool = False
    origins: tuple[Origin, ...] = ()
    """For a CPU tensor, what it was computed from."""


ON_DEVICE = Tag(on_device=True)
# For a tensor that the model cannot be blamed for: it fits with either device.
ANYWHERE = Tag()


def key_of(tensor: torch.Tensor) -> int:
    return _identity(tensor)[0]


def _identity(tensor: torch.Tensor) -> tuple[int, object]:
    return memory_of(tensor) or (id(tensor), tensor)


class Tags:
    """Tags go with memory, so that views, `.data` and `nn.Parameter(...)` need no rule of their own."""

    def __init__(self, start: Tags | None = None) -> None:
        SIMULATION.require()
        self._tags: dict[int, tuple[Tag, object]] = dict(start._tags) if start else {}

    def get(self, tensor: torch.Tensor) -> Tag | None:
        found = self._tags.get(key_of(tensor))
        return found[0] if found else None

    def set(self, tensor: torch.Tensor, tag: Tag) -> None:
        key, handle = _identity(tensor)
        self._tags[key] = (tag, handle)


def tensors_in(value: object) -> list[torch.Tensor]:
    """Operands are flat but for lists; this runs for every function, so it is kept small."""
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if type(value) is dict else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in tensors_in(item)]
