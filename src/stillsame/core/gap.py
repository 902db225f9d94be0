"""How far apart two recorded values are."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from stillsame.core import spill
from stillsame.core.blocks import BLOCK, blocks
from stillsame.core.values import Array, Leaf, same_leaf

_Floats = NDArray[np.float64]
_Pair = tuple[_Floats, _Floats]

# Code fills masked places with its dtype's largest value, so two dtypes spell one mask differently.
_LARGEST = np.array([65504.0, 3.3895313892515355e38, np.finfo(np.float32).max, np.finfo(np.float64).max])
_SMALLEST_FILL = 1e4
# Far enough above the smallest float32 that no square which matters is lost.
_SMALLEST_SQUARES = 1e-25
_NORMS: WeakKeyDictionary[Array, float] = WeakKeyDictionary()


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
    wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64

    def pairs() -> Iterator[_Pair]:
        return ((p.view(np.float64), q.view(np.float64)) for p, q in blocks(x, y, dtype=wide, keep=keep))

    with np.errstate(all="ignore"):
        if keep is None and x.size > BLOCK and (quick := _of_large_floats(a, b)):
            return quick
        gap = _of_plain_values(pairs()) or _beside_fills(pairs)
    if gap[0] or a.inexact or b.inexact or all((p == q).all() for p, q in blocks(x, y, keep=keep)):
        return Gap(*gap)
    # Large integers can differ and still be one float.
    return Gap(1.0, float(np.abs(x).max()), gap[2])


def _of_large_floats(a: Array, b: Array) -> Gap | None:
    """With no cast that is not needed, and each array's norm taken once. None for unusual values."""
    x, y = a.data, b.data
    if not all(side.dtype in (np.float32, np.float64) and side.flags.c_contiguous for side in (x, y)):
        return None
    norms = [_plain_norm(a), _plain_norm(b)]
    if not all(norms):
        return None
    x, y, room, squares = x.reshape(-1), y.reshape(-1), np.empty(BLOCK, np.result_type(x, y)), 0.0
    for start in range(0, x.size, BLOCK):
        part = x[start : start + BLOCK]
        difference = np.subtract(part, y[start : start + BLOCK], out=room[: part.size])
        squares += float(difference.dot(difference))
        spill.note_read(2 * room.nbytes)
    return Gap(math.sqrt(squares), max(norms), x.size) if squares > _SMALLEST_SQUARES else None


def _plain_norm(array: Array) -> float:
    """Zero if there is a fill, an infinity or a NaN, or if the squares are too small to be added."""
    if array not in _NORMS:
        flat, squares = array.data.reshape(-1), 0.0
        for start in range(0, flat.size, BLOCK):
            part = flat[start : start + BLOCK]
            own = float(part.dot(part))
            plain = own < _SMALLEST_FILL**2 / 4 or max(part.max(), -part.min()) < _SMALLEST_FILL / 2
            squares += own if plain else math.nan
            spill.note_read(part.nbytes)
        _NORMS[array] = math.sqrt(squares) if squares > _SMALLEST_SQUARES else 0.0
    return _NORMS[array]


def _of_plain_values(pairs: Iterator[_Pair]) -> tuple[float, float, int] | None:
    """The fields of a gap, unless there is a fill, an infinity or a NaN."""
    distance = norm_x = norm_y = 0.0
    size = 0
    for x, y in pairs:
        of_x, of_y = _norm(x), _norm(y)
        if not (of_x + of_y < _SMALLEST_FILL or np.abs(x).max() + np.abs(y).max() < _SMALLEST_FILL):
            return None
        distance = math.hypot(distance, _norm(x - y))
        norm_x, norm_y, size = math.hypot(norm_x, of_x), math.hypot(norm_y, of_y), size + x.size
    return distance, max(norm_x, norm_y), size


def _beside_fills(pairs: Callable[[], Iterator[_Pair]]) -> tuple[float, float, int]:
    """A fill such as -1e9 would swamp the norm and hide every gap beside it."""
    limit, size = _SMALLEST_FILL, 0
    for x, y in pairs():
        magnitude, equal, _ = _sorted_out(x, y)
        peak = float(magnitude[~equal].max(initial=0))
        limit, size = max(limit, 100 * peak), size + x.size
        if not math.isfinite(peak):
            return math.inf, 0.0, sum(x.size for x, _ in pairs())
    norms = [0.0, 0.0, 0.0]
    for x, y in pairs():
        magnitude, equal, largest = _sorted_out(x, y)
        ordinary = ~equal | ((magnitude < limit) & ~largest)
        x, y = x[ordinary], y[ordinary]
        norms = list(map(math.hypot, norms, map(_norm, (x - y, x, y))))
    return norms[0], max(norms[1:]), size


def _sorted_out(x: _Floats, y: _Floats) -> tuple[_Floats, NDArray[np.bool_], NDArray[np.bool_]]:
    """The larger magnitude, where the two count as equal, and where both are some dtype's largest value."""
    size_x, size_y = np.abs(x), np.abs(y)
    largest = np.minimum(size_x, size_y) >= _LARGEST[0]
    if largest.any():
        largest = np.isin(size_x, _LARGEST) & np.isin(size_y, _LARGEST) & (np.sign(x) == np.sign(y))
    return np.maximum(size_x, size_y), (x == y) | (np.isnan(x) & np.isnan(y)) | largest, largest


def _norm(values: _Floats) -> float:
    norm = math.sqrt(values.dot(values))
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
