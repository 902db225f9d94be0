"""The positions that the inputs' mask excludes, and where they lie in other arrays."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from stillsame.core.blocks import BLOCK
from stillsame.core.gap import Gap, measure
from stillsame.core.values import Array, Leaf, Tree

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Padding:
    masks: dict[str, Mask]
    """By input name: batch by position, true where the position is real."""

    @classmethod
    def of(cls, inputs: Tree) -> Padding:
        masks = {name: _real_positions(name.lower(), leaf) for name, leaf in inputs.items()}
        return cls({name: mask for name, mask in masks.items() if mask is not None})

    def keep(self, leaf: Leaf) -> Mask | None:
        """What to judge of this array, or None for all of it."""
        if not isinstance(leaf, Array):
            return None
        placed = [m for mask in self.masks.values() if (m := _placed(mask, leaf.data.shape)) is not None]
        # Where two masks fit, either may be the right one, so only what both exclude is left out.
        keep = reduce(np.logical_or, placed) if placed else None
        return None if keep is None or keep.all() else keep

    def gap(self, a: Leaf, b: Leaf) -> Gap:
        if not (isinstance(a, Array) and isinstance(b, Array)) or a.data.size <= BLOCK:
            return measure(a, b, self.keep(a))
        known = self._gaps.setdefault(a, WeakKeyDictionary())
        if b not in known:
            known[b] = measure(a, b, self.keep(a))
        return known[b]

    @cached_property
    def _gaps(self) -> WeakKeyDictionary[Array, WeakKeyDictionary[Array, Gap]]:
        """A recorded array never changes, and large ones are asked about again and again."""
        return WeakKeyDictionary()

    @property
    def excluded(self) -> int:
        return sum(int((~mask).sum()) for mask in self.masks.values())


def _real_positions(name: str, leaf: Leaf) -> Mask | None:
    if "mask" not in name or not isinstance(leaf, Array) or leaf.data.ndim != 2 or not leaf.data.size:
        return None
    data = leaf.data
    if not ((data == 0) | (data == 1) | (data == -np.inf)).all():
        return None
    marked: Mask = data != 0
    # transformers and torch.nn each fix what a mark means. Under any other name a row of one value
    # settles it, since no row is all padding.
    if name.endswith("attention_mask") and not leaf.inexact:
        readings = [marked]
    elif name.endswith("key_padding_mask"):
        readings = [~marked]
    else:
        readings = [real for real in (marked, ~marked) if real.all(axis=1).any()]
    return next((real for real in readings if _is_padding(real)), None)


def _is_padding(real: Mask) -> bool:
    """Each row is one unbroken stretch, and the rows are not the steps of a causal mask."""
    starts = np.diff(real.astype(np.int8), axis=1, prepend=0) == 1
    causal = len(real) == real.shape[1] > 3 and np.array_equal(real, np.tri(len(real), dtype=bool))
    return bool((starts.sum(axis=1) == 1).all()) and not causal


def _placed(mask: Mask, shape: tuple[int, ...]) -> Mask | None:
    rows, length = mask.shape
    spare = (1,) * (len(shape) - 2)
    if len(shape) == 4 and (shape[0], shape[2]) == (rows, length):  # batch, head, position, feature
        return mask[:, None, :, None]
    if shape[:2] == (rows, length):
        return mask.reshape(rows, length, *spare)
    if shape[:2] == (length, rows):
        return mask.T.reshape(length, rows, *spare)
    if len(shape) == 3 and (shape[0], shape[2]) == (rows, length):  # batch, channel, position
        return mask[:, None, :]
    return None
