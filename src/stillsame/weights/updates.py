"""The form of the update between two matrices: a few rows, or a product of two thin matrices."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from stillsame.core.tensors import LazyTensor, Values
from stillsame.core.values import unit_roundoff
from stillsame.weights.difference import Difference

HIGHEST_RANK = 128
# The rank is read from this many rows, so that it costs far less than reading the tensor.
_STRETCHES, _STRETCH = 10, 16
_FIRST_COLUMNS = 256
# Rounding a tensor moves it by about 0.43 of the unit roundoff, and both sides may be rounded.
_TWO_ROUNDINGS = 0.7


@dataclass(frozen=True)
class LowRank:
    rank: int
    left: float
    """The relative gap once the update is taken away."""


def changed_rows(a: LazyTensor, b: LazyTensor) -> list[int]:
    return [
        start + int(row)
        for (start, x), (_, y) in zip(a.row_blocks(), b.row_blocks(), strict=True)
        for row in np.flatnonzero((x != y).reshape(len(x), -1).any(axis=1))
    ]


def low_rank(a: LazyTensor, b: LazyTensor, found: Difference) -> LowRank | None:
    """Only if taking the update away leaves rounding in the whole tensor. Further axes count as columns."""
    if len(a.shape) < 2 or not all("float" in side.dtype for side in (a, b)):
        return None
    rows, columns = a.shape[0], a.size // a.shape[0]
    roundoff = max(map(unit_roundoff, (a.dtype, b.dtype, "float32")))
    most = min(HIGHEST_RANK, rows // 2, columns // 2)
    # Nearer to the rounding than this, any update would seem to be of low rank.
    if not most or found.relative < 2 * roundoff:
        return None
    x, y = _some_rows(a), _some_rows(b)
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        return None
    some = slice(None, None, max(1, columns // _FIRST_COLUMNS))
    if _rank(x[:, some], y[:, some], roundoff) > most:
        return None
    if not 0 < (rank := _rank(x, y, roundoff)) <= most:
        return None
    update, sampled = y.astype(np.float64) - x, len(x)
    basis = np.linalg.qr(update.T @ np.linalg.eigh(update @ update.T)[1][:, -rank:])[0].astype(np.float32)
    squares = 0.0
    for (_, x), (_, y) in zip(a.row_blocks(), b.row_blocks(), strict=True):
        update = (y - x).reshape(len(x), -1)
        update -= (update @ basis) @ basis.T
        squares += float(np.vdot(update, update))
    left = math.sqrt(squares / max(found.squares_a, found.squares_b))
    # The basis has the sample's rounding in it, and the products here add float32's own.
    allowed = _TWO_ROUNDINGS * roundoff * math.sqrt(sampled / (sampled - rank))
    allowed += unit_roundoff("float32") * (2 + 16 * found.relative)
    return LowRank(rank, left) if left <= min(allowed, found.relative / 3) else None


def _some_rows(tensor: LazyTensor) -> Values:
    rows = tensor.shape[0]
    if rows <= _STRETCHES * _STRETCH:
        return tensor.values().reshape(rows, -1)
    starts = np.linspace(0, rows - _STRETCH, _STRETCHES, dtype=int).tolist()
    return np.concatenate([tensor.rows(n, n + _STRETCH).reshape(_STRETCH, -1) for n in starts])


def _rank(x: Values, y: Values, roundoff: float) -> int:
    """How many singular values of the update are above those that rounding could make."""
    update = y.astype(np.float64) - x
    squares = np.square(y, dtype=np.float64) + np.square(x, dtype=np.float64)
    floor = roundoff * sum(math.sqrt(squares.sum(axis).max() / 2) for axis in (0, 1))
    return int(np.count_nonzero(np.linalg.eigvalsh(update @ update.T) > floor**2))


def worst_row(a: LazyTensor, b: LazyTensor) -> float:
    """The largest relative gap of a row. One that is smaller than is usual is held against the usual size."""
    if len(a.shape) < 2:
        return 0.0
    gaps, sizes = [], []
    for (_, x), (_, y) in zip(a.row_blocks(), b.row_blocks(), strict=True):
        finite = np.isfinite(x) & np.isfinite(y)
        x, y = (np.where(finite, side, 0).reshape(len(x), -1) * np.float64(1) for side in (x, y))
        gaps.append(np.linalg.norm(x - y, axis=1))
        sizes.append(np.maximum(np.linalg.norm(x, axis=1), np.linalg.norm(y, axis=1)))
    size = np.concatenate(sizes)
    return float((np.concatenate(gaps) / np.maximum(size, size.mean() or 1)).max())
