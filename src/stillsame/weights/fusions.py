"""Finds a tensor that is several others joined, as query, key and value often are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from stillsame.core.tensors import LazyTensor, Values
from stillsame.weights.casts import rounded_alike
from stillsame.weights.difference import equal
from stillsame.weights.lookup import Lookup
from stillsame.weights.relations import reordering


@dataclass(frozen=True)
class Fusion:
    parts: list[str]
    how: str
    """As in "joined along axis 0"."""
    whole: LazyTensor
    tensors: dict[str, LazyTensor]
    """Those of the parts."""


class Parts:
    """The tensors that a fused one may be made of. Each is used once."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self._left = {key: tensor for key, tensor in tensors.items() if tensor.size}
        self._lookup = Lookup(self._left, lambda tensor: tensor.first)

    def fused_in(self, whole: LazyTensor) -> Fusion | None:
        """Proved on every value. The parts may also be transposed, stacked or interleaved."""
        if not self._starting_with(whole.first, whole):
            return None
        values = whole.values()
        joined = (self._along(axis, whole, values) for axis in range(values.ndim))
        found = next(filter(None, joined), None) or self._interleaved(whole, values)
        if not found and values.ndim > 2:  # as each expert's gate and up are joined, and the experts stacked
            found = self._along(0, whole, values.reshape(-1, values.shape[-1]))
            found = found and replace(found, how="joined and stacked")
        for key in found.parts if found else ():
            del self._left[key]
        return found

    def _starting_with(self, value: Values, whole: LazyTensor) -> list[str]:
        alike = self._lookup.like(whole, value)
        return [key for key, part in alike.items() if key in self._left and part.size < whole.size]

    def _along(self, axis: int, whole: LazyTensor, values: Values) -> Fusion | None:
        rest, turned = np.moveaxis(values, axis, 0), False
        used: list[str] = []
        while len(rest):
            for key in self._starting_with(rest.flat[:1], whole):
                if key not in used and (found := self._lies_first(key, axis, whole, rest)):
                    used.append(key)
                    rest, turned = rest[found[0] :], turned or found[1]
                    break
            else:
                return None
        verb = "stacked" if len(self._left[used[0]].shape) < values.ndim else "joined"
        return self._fusion(used, f"{'transposed and ' if turned else ''}{verb} along axis {axis}", whole)

    def _fusion(self, parts: list[str], how: str, whole: LazyTensor) -> Fusion:
        return Fusion(parts, how, whole, {key: self._left[key] for key in parts})

    def _lies_first(self, key: str, axis: int, whole: LazyTensor, rest: Values) -> tuple[int, bool] | None:
        """How many slices of `rest` it takes up, and whether it is transposed."""
        part = self._left[key]
        length, over = divmod(part.size, rest[0].size)
        if over or length > len(rest):
            return None
        stacked = length == 1 and len(part.shape) < rest.ndim
        there = rest[0] if stacked else np.moveaxis(rest[:length], 0, axis)
        for turned, layout in enumerate((there, there.T)):
            if layout.shape == part.shape and equal(layout, part.values(), whole, part):
                return length, bool(turned)
        return None

    def _interleaved(self, whole: LazyTensor, values: Values) -> Fusion | None:
        """The rows may be dealt out head by head. A part is known by its first column."""
        column, used = values.reshape(len(values), -1)[:, 0], []
        for key, part in self._left.items():
            if part.shape and part.size < whole.size and part.shape[1:] == whole.shape[1:]:
                known = rounded_alike(column, part, whole)
                starts = (rows.reshape(len(rows), -1)[:, 0] for _, rows in part.row_blocks(2**12))
                if all(np.isin(rounded_alike(start, part, whole), known).all() for start in starts):
                    used.append(key)
        parts = [self._left[key] for key in used]
        if sum(part.size for part in parts) != whole.size:
            return None
        joined = LazyTensor.of(np.concatenate([part.values() for part in parts]), parts[0].dtype)
        found = reordering(joined, whole)
        if not found or 0 not in found.orders:
            return None
        places = np.split(np.argsort(found.orders[0]), np.cumsum([part.shape[0] for part in parts])[:-1])
        in_order = [used[number] for number in np.argsort([rows.mean() for rows in places])]
        return self._fusion(in_order, "joined with their rows interleaved", whole)
