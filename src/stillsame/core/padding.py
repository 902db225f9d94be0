"""The positions that the inputs' mask excludes, and where they lie in other arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import permutations
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from stillsame.core.blocks import BLOCK
from stillsame.core.gap import Gap, measure
from stillsame.core.values import Array, Leaf, Tree, same_leaf

Mask = NDArray[np.bool_]
Shape = tuple[int, ...]
Axes = tuple[int, int]
"""Of an array: that of the batch, and that of the positions."""


@dataclass(frozen=True)
class Padding:
    masks: dict[str, Mask]
    """By input name: batch by position, true where the position is real."""
    axes: Mapping[str, Callable[[Shape], Axes | None]] = field(default_factory=dict)
    """By input name: where that mask lies in arrays of a shape. Without one, it is guessed from the sizes."""

    @classmethod
    def of(cls, inputs: Tree) -> Padding:
        masks = {name: _real_positions(name.lower(), leaf) for name, leaf in inputs.items()}
        return cls({name: mask for name, mask in masks.items() if mask is not None})

    def keep(self, leaf: Leaf) -> Mask | None:
        """What to judge of this array, or None for all of it. To find that out may cost a run."""
        if not isinstance(leaf, Array):
            return None
        placed = [m for name in self.masks if (m := self._placed(name, leaf.data.shape)) is not None]
        # Where two masks fit, either may be the right one, so only what both exclude is left out.
        keep = reduce(np.logical_or, placed) if placed else None
        return None if keep is None or keep.all() else keep

    def _placed(self, name: str, shape: Shape) -> Mask | None:
        if (name, shape) not in self._places:
            mask = self.masks[name]
            asks = name in self.axes and not mask.all()
            axes = self.axes[name](shape) if asks else usual_axes(mask, shape)
            self._places[name, shape] = None if axes is None else laid_on(mask, axes, len(shape))
        return self._places[name, shape]

    @cached_property
    def _places(self) -> dict[tuple[str, Shape], Mask | None]:
        return {}

    def gap(self, a: Leaf, b: Leaf) -> Gap:
        if not (isinstance(a, Array) and isinstance(b, Array)) or a.data.size <= BLOCK:
            return self._measured(a, b)
        known = self._gaps.setdefault(a, WeakKeyDictionary())
        if b not in known:
            known[b] = self._measured(a, b)
        return known[b]

    def _measured(self, a: Leaf, b: Leaf) -> Gap:
        # Equal values need no mask, and so no run to place it.
        return Gap(0.0) if self.masks and same_leaf(a, b) else measure(a, b, self.keep(a))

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


def usual_axes(mask: Mask, shape: Shape) -> Axes | None:
    """A guess from the sizes: batch first, time first, or with heads or channels between the two."""
    order = {3: ((0, 1), (1, 0), (0, 2)), 4: ((0, 2), (0, 1), (1, 0))}.get(len(shape), ((0, 1), (1, 0)))
    return next((axes for axes in order if _fits(mask, shape, axes)), None)


def fitting_axes(mask: Mask, shape: Shape) -> list[Axes]:
    """Every pair of axes that has the mask's two sizes, the usual one first."""
    usual = usual_axes(mask, shape)
    fitting = (axes for axes in permutations(range(len(shape)), 2) if _fits(mask, shape, axes))
    return sorted(((batch, position) for batch, position in fitting), key=lambda axes: axes != usual)


def _fits(mask: Mask, shape: Shape, axes: tuple[int, ...]) -> bool:
    return max(axes) < len(shape) and all(shape) and (shape[axes[0]], shape[axes[1]]) == mask.shape


def laid_on(mask: Mask, axes: Axes, ndim: int) -> Mask:
    """The mask, ready to be broadcast over an array with that many axes."""
    return np.moveaxis(mask.reshape(*mask.shape, *(1,) * (ndim - 2)), (0, 1), axes)
