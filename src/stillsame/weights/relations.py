"""How one tensor is made of another's values. Each relation is proved on every value, up to a cast."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from stillsame.core.tensors import LazyTensor, Values
from stillsame.weights.casts import rounded_alike
from stillsame.weights.difference import difference, equal

_MOST_AXES = 5


@dataclass(frozen=True, eq=False)
class Relation:
    how: Literal["equal", "cast", "reshaped", "transposed", "permuted"]
    axes: tuple[int, ...] = ()
    """If transposed: `b` is `a.transpose(axes)`."""
    orders: dict[int, Values] = field(default_factory=dict)
    """If permuted: `b` is `a.take(order, axis)`, for each axis here."""

    @property
    def in_place(self) -> bool:
        return self.how in ("equal", "cast")


def relation(a: LazyTensor, b: LazyTensor) -> Relation | None:
    """None if `b` holds other values than `a`."""
    if a.size != b.size:
        return None
    found = difference(a, b)
    if found.agrees and a.shape == b.shape:
        return Relation("cast" if a.dtype != b.dtype else "equal")
    if found.agrees:
        return Relation("reshaped")
    return reordering(a, b) if found.same_extremes else None


def reordering(a: LazyTensor, b: LazyTensor) -> Relation | None:
    """For two that are known to differ as they lie. It holds all of `a` in memory, and a block of `b`."""
    if not 0 < len(a.shape) == len(b.shape) <= _MOST_AXES or sorted(a.shape) != sorted(b.shape):
        return None
    values = a.values()
    for axes in list(itertools.permutations(range(values.ndim)))[1:]:
        turned = values.transpose(axes)
        if turned.shape == b.shape and all(
            equal(turned[start : start + len(rows)], rows, a, b) for start, rows in b.row_blocks()
        ):
            return Relation("transposed", axes)
    if a.shape == b.shape and (orders := _orders(a, b)):
        for start, rows in b.row_blocks():
            stop = start + len(rows)
            own = values[orders[0][start:stop]] if 0 in orders else values[start:stop]
            for axis in orders.keys() - {0}:
                own = own.take(orders[axis], axis)
            if not equal(own, rows, a, b):
                return None
        return Relation("permuted", orders=orders)
    return None


def _orders(a: LazyTensor, b: LazyTensor) -> dict[int, Values]:
    """For each axis whose slices are the same ones in another order: where those of `b` lie in `a`."""
    orders = {}
    for axis, (ours, theirs) in enumerate(zip(_slice_hashes(a, b), _slice_hashes(b, a), strict=True)):
        # Slices that are in place stay there, even if there are equal ones elsewhere.
        order, moved = np.arange(len(ours)), np.flatnonzero(ours != theirs)
        order[moved[np.argsort(theirs[moved], kind="stable")]] = moved[np.argsort(ours[moved], kind="stable")]
        if not np.array_equal(ours[order], theirs):
            return {}
        if len(moved):
            orders[axis] = order
    return orders


def _slice_hashes(tensor: LazyTensor, other: LazyTensor) -> list[Values]:
    """By axis, a hash of each slice that ignores the order inside it, as other axes may be permuted too."""
    hashes = [np.zeros(length, np.uint32) for length in tensor.shape]
    for start, rows in tensor.row_blocks():
        with np.errstate(all="ignore"):  # adding zero makes -0.0 into 0.0
            bits = (rounded_alike(rows, tensor, other).real.astype(np.float32) + 0).view(np.uint32)
        for _ in range(2):
            bits = (bits ^ (bits >> 15)) * np.uint32(0x9E3779B1)
        for axis, sums in enumerate(hashes):
            part = sums if axis else sums[start : start + len(rows)]
            part += bits.sum(tuple(n for n in range(bits.ndim) if n != axis), np.uint32)
    return hashes


def found_among(tensor: LazyTensor, others: Mapping[str, LazyTensor]) -> Iterator[tuple[str, Relation]]:
    """The names under which its values are, in any layout, in the order of `others`."""
    for name, other in others.items():
        alike = other.size == tensor.size and equal(tensor.extremes, other.extremes, tensor, other)
        if alike and (found := relation(tensor, other)):
            yield name, found
