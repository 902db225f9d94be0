"""Inputs of other sizes, made out of one batch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stillsame.checks.varying import Arrays, resized
from stillsame.core.padding import Mask, Padding
from stillsame.core.values import Array, Tree

_MOST_CHANNELS = 4


@dataclass(frozen=True)
class Batch:
    arrays: Arrays

    @cached_property
    def main(self) -> str:
        """The input whose sizes the others follow: the first that has more than a batch axis."""
        return min(self.arrays, key=lambda path: (self.arrays[path].data.ndim < 2, "mask" in path.lower()))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[self.main].data.shape

    @property
    def is_text(self) -> bool:
        return len(self.shape) == 2 and not self.arrays[self.main].inexact

    @cached_property
    def real(self) -> Mask | None:
        """The positions that the main input's mask keeps."""
        masks = Padding.of(dict(self.arrays)).masks.values()
        return next((mask for mask in masks if mask.shape == self.shape[:2]), None)

    @property
    def image_axes(self) -> tuple[int, int] | None:
        if len(self.shape) != 4:
            return None
        return (1, 2) if self.shape[3] <= _MOST_CHANNELS < self.shape[1] else (2, 3)

    def with_rows(self, rows: int) -> Batch:
        return self._resized(0, rows, [p for p, x in self.arrays.items() if len(x.data) == self.shape[0]])

    def with_size(self, axis: int, size: int) -> Batch:
        """Inputs that are as large as the main one up to that axis change with it."""
        alike = [p for p, x in self.arrays.items() if x.data.shape[: axis + 1] == self.shape[: axis + 1]]
        return self._resized(axis, size, alike)

    def _resized(self, axis: int, size: int, paths: list[str]) -> Batch:
        return self._with(resized(self.arrays, dict.fromkeys(paths, (axis,)), self.shape[axis], size))

    def one_row(self, length: int) -> Batch:
        """With no padding. A longer row starts as a shorter one does, so lengths can be narrowed down."""
        if not self.is_text:
            return self.with_rows(1).with_size(1, length)
        ids = self.arrays[self.main]
        real = np.ones(self.shape, bool) if self.real is None else self.real
        fullest = int(real.sum(axis=1).argmax())
        row = ids.data[fullest][real[fullest]]
        # The first and last tokens may be special, and a head may count on finding them there alone.
        inner = ids.data[real & ~np.isin(ids.data, row[[0, -1]])]
        draws = np.random.default_rng(0).choice(inner if inner.size else row, length)
        tokens = np.concatenate([np.concatenate([row[:-1], draws])[: length - 1], row[-1:]])
        alone = {
            path: Array(x.data[[fullest]], x.dtype)
            for path, x in self.arrays.items()
            if len(x.data) == len(real)
        }
        bare = self._with(dict(alone))._at(np.flatnonzero(real[fullest])[None]).with_size(1, length)
        return bare._with({self.main: Array(tokens[None], ids.dtype)})

    def padded_on_the_other_side(self) -> Batch | None:
        if self.real is None or self.real.all():
            return None
        last = self.real if self.real[:, 0].all() else ~self.real
        return self._at(np.argsort(last, axis=1, kind="stable"))

    def in_two_segments(self) -> Batch | None:
        """As a pair of texts, which is what a reranker gets. None if it has no segments, or uses them."""
        types = self.arrays.get("token_type_ids")
        if types is None or not self.is_text or types.data.shape != self.shape or types.data.any():
            return None
        real = np.ones(self.shape, bool) if self.real is None else self.real
        second = real & (2 * real.cumsum(axis=1) > real.sum(axis=1, keepdims=True))
        return self._with({"token_type_ids": Array(second.astype(types.data.dtype), types.dtype)})

    def _at(self, places: NDArray[np.intp]) -> Batch:
        rows = np.arange(len(places))[:, None]
        return self._with(
            {
                path: Array(x.data[rows, places], x.dtype)
                for path, x in self.arrays.items()
                if x.data.shape[:2] == self.shape[:2]
            }
        )

    def _with(self, changes: Tree) -> Batch:
        return Batch({**self.arrays, **{path: x for path, x in changes.items() if isinstance(x, Array)}})
