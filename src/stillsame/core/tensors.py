"""Named tensors whose values are read only when they are asked for, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]

# A block of each side and their difference fit a core's cache.
_BLOCK = 2**16


@dataclass(frozen=True, eq=False)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: str
    """As it is stored. The values of a float type narrower than float32 are read as float32."""
    read: Callable[[int, int], Values]
    """The flattened values from a start to a stop. The result must not be written to."""
    identity: Hashable = None
    """Equal for tied tensors. None where the format cannot show ties."""

    @classmethod
    def of(cls, values: Values, dtype: str | None = None) -> LazyTensor:
        flat = values.reshape(-1)
        wide = np.float32 if values.dtype == np.float16 else values.dtype

        def read(start: int, stop: int) -> Values:
            return flat[start:stop].astype(wide, copy=False)

        return cls(values.shape, dtype or values.dtype.name, read)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    def values(self) -> Values:
        return self.read(0, self.size).reshape(self.shape)

    def blocks(self) -> Iterator[Values]:
        for start in range(0, self.size, _BLOCK):
            yield self.read(start, min(start + _BLOCK, self.size))

    def rows(self, start: int, stop: int) -> Values:
        width = math.prod(self.shape[1:])
        return self.read(start * width, stop * width).reshape(stop - start, *self.shape[1:])

    def row_blocks(self, size: int = 4 * _BLOCK) -> Iterator[tuple[int, Values]]:
        """Whole rows, with the number of the first."""
        step = max(1, size // max(1, math.prod(self.shape[1:])))
        for start in range(0, self.shape[0], step):
            yield start, self.rows(start, min(start + step, self.shape[0]))

    @cached_property
    def first(self) -> Values:
        """Its first value, if it has any, which no transposition changes."""
        return self.read(0, min(self.size, 1)).copy()

    @cached_property
    def extremes(self) -> Values:
        """The least and the largest value, which no reordering changes."""
        found = np.array([(block.min(), block.max()) for block in self.blocks()] or [(0, 0)])
        return np.array([found.min(), found.max()])

    def is_constant(self) -> bool:
        return all((block == self.first).all() for block in self.blocks())

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


NamedTensors = dict[str, LazyTensor]


@dataclass(frozen=True)
class Checkpoint:
    """The weights of one side."""

    tensors: NamedTensors
    unreadable: list[str] = field(default_factory=list)
    """The keys of those tensors that have a shape but no values, as on the meta device."""
    notes: list[str] = field(default_factory=list)
    unsaved: frozenset[str] = frozenset()
    """Of a model: the buffers that it leaves out of its state dict, and an older file may hold."""
    ignores: tuple[str, ...] = ()
    """Of a model: patterns for keys that it has no use for, and skips when it loads."""
    widened: bool = False
    """Its loader chose the dtype, so the file may hold a narrower one."""
