"""How far apart two recorded values are."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.trace.values import Array, Leaf, same_leaf

# Code fills masked places with its dtype's largest value, so two dtypes spell one mask differently.
_LARGEST = np.array([65504.0, 3.3895313892515355e38, np.finfo(np.float32).max, np.finfo(np.float64).max])
_SMALLEST_FILL = 1e4


@dataclass(frozen=True)
class Gap:
    distance: float
    """The L2 distance. Infinite for other shapes or labels, or NaN or infinity on one side only."""
    scale: float = 0.0
    """The L2 norm of the larger side, fill values apart."""
    size: int = 0

    @property
    def relative(self) -> float:
        return self.distance / self.scale if self.scale else self.distance

    def __bool__(self) -> bool:
        return self.distance > 0


def measure(a: Leaf, b: Leaf, keep: NDArray[np.bool_] | None = None) -> Gap:
    """The gap over the elements that `keep`, if given, broadcasts to."""
    if same_leaf(a, b):
        return Gap(0.0)
    if not (isinstance(a, Array) and isinstance(b, Array)) or a.data.shape != b.data.shape:
        return Gap(math.inf)
    x, y = a.data, b.data
    if keep is not None:
        x, y = (side[np.broadcast_to(keep, side.shape)] for side in (x, y))
    with np.errstate(all="ignore"):
        if a.inexact or b.inexact:
            wide = np.result_type(x, y, np.float64)
            return _between(*(np.ravel(side).astype(wide, copy=False).view(np.float64) for side in (x, y)))
        gap = _between(x.ravel().astype(np.float64), y.ravel().astype(np.float64))
    # Large integers can differ and still be one float.
    return gap if gap or np.array_equal(x, y) else Gap(1.0, float(np.abs(x).max()), x.size)


def _between(x: NDArray[np.float64], y: NDArray[np.float64]) -> Gap:
    size = x.size
    if size and not max(x.max(), -x.min()) + max(y.max(), -y.min()) < _SMALLEST_FILL:
        magnitude = np.maximum(np.abs(x), np.abs(y))
        largest = np.isin(np.abs(x), _LARGEST) & np.isin(np.abs(y), _LARGEST) & (np.sign(x) == np.sign(y))
        equal = (x == y) | (np.isnan(x) & np.isnan(y)) | largest
        if not np.isfinite(magnitude[~equal]).all():
            return Gap(math.inf, size=size)
        # A fill such as -1e9 would swamp the norm and hide every gap beside it.
        limit = max(_SMALLEST_FILL, 100 * magnitude[~equal].max(initial=0))
        ordinary = ~equal | ((magnitude < limit) & ~largest)
        x, y = x[ordinary], y[ordinary]
    return Gap(_norm(x - y), max(_norm(x), _norm(y)), size)


def _norm(values: NDArray[np.float64]) -> float:
    norm = math.sqrt(np.einsum("i,i", values, values))  # not BLAS, whose threads fight the model's
    if 1e-140 < norm < math.inf or not values.any():
        return norm
    peak = float(np.abs(values).max())  # the squares left float64's range
    return peak * _norm(values / peak) if peak < math.inf else peak


def worst_element(a: Array, b: Array) -> tuple[list[int], Any, Any, int]:
    """Of two arrays of one shape: the index of the largest gap, both values, and how many differ."""
    x, y = (side.data.astype(np.result_type(side.data, np.float64)) for side in (a, b))
    with np.errstate(all="ignore"):
        differs = (a.data != b.data) & ~(np.isnan(x) & np.isnan(y))
        distance = np.where(differs, np.nan_to_num(np.abs(x - y), nan=np.inf), -1)
    index = np.unravel_index(np.argmax(distance), x.shape)
    return [int(i) for i in index], a.data[index], b.data[index], int(np.count_nonzero(differs))
