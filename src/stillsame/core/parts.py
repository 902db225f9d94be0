"""Rows, channels and elements whose gap one norm over the whole tensor would hide."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.core import spill
from stillsame.core.blocks import BLOCK
from stillsame.core.gap import Gap, measure
from stillsame.core.values import Array, Leaf

Mask = NDArray[np.bool_]
_Floats = NDArray[np.float64]

FAR_SMALLER = 64
# With fewer values, a row or channel may be small by chance.
_FEWEST_VALUES = 4
# Values that lie this many digits apart, times their number, do so by chance once in 100,000 times.
_DIGITS_APART = 5
_MOST_BANDS = 4
PART_SLACK = 10
_FILL = 1e30
_FLOAT16_FILL = 65504.0


def small_parts(leaf: Leaf, keep: Mask | None = None, ratio: float = FAR_SMALLER) -> list[Mask]:
    """Masks of the rows, channels or elements that are `ratio` times smaller than others."""
    if not isinstance(leaf, Array) or leaf.data.dtype.kind != "f" or leaf.data.size < 2:
        return []
    data, masks = leaf.data, []
    for squares in _slice_sums(data, None, keep):
        top = squares.max()
        for _ in range(_MOST_BANDS if data.size >= _FEWEST_VALUES * squares.size else 0):
            small = squares < top / ratio**2
            if not (top := squares.max(where=small, initial=0)):
                break
            masks.append(small)
    masks += [np.abs(data) < limit for limit in _empty_octaves(data, keep, ratio)]
    return [mask if keep is None else mask & keep for mask in masks]


def _empty_octaves(data: NDArray[Any], keep: Mask | None, ratio: float) -> list[float]:
    """Limits between the sizes that the elements have, as beside an additive mask."""
    lowest, counts = -1100, np.zeros(2200, dtype=np.int64)
    for (block,) in _rows(data, keep=keep):
        counts += np.bincount(np.frexp(block[block != 0])[1] - lowest, minlength=len(counts))
    used = np.flatnonzero(counts)
    empty, below = np.diff(used) - 1, np.cumsum(counts[used])[:-1]
    apart = (empty >= math.log2(ratio)) & (below * empty * math.log10(2) >= _DIGITS_APART)
    return [
        math.ldexp(1, int(used[i] + empty[i] // 2) + lowest) for i in np.flatnonzero(apart)[-_MOST_BANDS:]
    ]


def worst_slice(a: Leaf, b: Leaf, keep: Mask | None = None) -> float:
    """The largest relative gap of any row or channel, less what chance gives the worst of many."""
    if not (isinstance(a, Array) and isinstance(b, Array)) or a.data.shape != b.data.shape:
        return 0.0
    if a.data.dtype.kind != "f" or b.data.dtype.kind != "f" or a.data.size < 2:
        return 0.0
    worst = 0.0
    sums = (_slice_sums(x, y, keep) for x, y in ((a.data, b.data), (a.data, None), (b.data, None)))
    for apart, x, y in zip(*sums, strict=True):
        if (scales := np.maximum(x, y)).any():
            # One that happens to lie near zero has the rounding of the others.
            relative = np.sqrt(apart / np.maximum(scales, np.median(scales[scales > 0])))
            worst = max(worst, float(relative.max()) / (2 + 8 / math.sqrt(a.data.size / apart.size)))
    return worst


def largest_element(a: Leaf, b: Leaf, keep: Mask | None = None) -> Gap:
    """The largest gap of one element, beside the size of the largest element."""
    if not (isinstance(a, Array) and isinstance(b, Array)) or a.data.shape != b.data.shape:
        return Gap(0.0)
    if a.data.dtype.kind != "f" or b.data.dtype.kind != "f" or not (a.data.ndim and a.data.size):
        return Gap(0.0)
    peaks = [(np.abs(x - y).max(), np.abs(x).max()) for x, y in _rows(a.data, b.data, keep=keep)]
    distance, scale = np.max(peaks, axis=0)
    return Gap(float(distance), float(scale), 1)


def worst_part(a: Leaf, b: Leaf, masks: list[Mask]) -> float:
    """Likewise for small parts, whose values may rightly be much less exact than the large ones."""
    return max((measure(a, b, mask).relative for mask in masks), default=0.0) / PART_SLACK


def could_hide(leaf: Leaf, distance: float, size: float) -> bool:
    """Whether a slice could have this relative gap, going by a sample. It spares most tensors the search."""
    if not isinstance(leaf, Array) or leaf.data.size <= BLOCK:
        return distance > 0
    sample = np.abs(leaf.data.flat[:: leaf.data.size // 512 | 1])
    return (
        not distance <= size * np.quantile(sample[sample > 0], 0.25) if (sample > 0).any() else distance > 0
    )


def _slice_sums(x: NDArray[Any], y: NDArray[Any] | None, keep: Mask | None) -> list[_Floats]:
    """The squares of `x`, or of `x - y`, summed for each row and for each index of each axis."""
    by_row, by_column = [], np.zeros(x.shape[-1])
    for block, *other in _rows(*((x,) if y is None else (x, y)), keep=keep):
        squares = np.square(block - other[0] if other else block)
        by_row.append(squares.sum(axis=1))
        by_column += squares.sum(axis=0)
    rows = np.concatenate(by_row).reshape(*x.shape[:-1], 1)
    axes = range(x.ndim - 1) if x.ndim > 2 else ()
    along = [rows.sum(tuple(other for other in axes if other != axis), keepdims=True) for axis in axes]
    return [sums for sums in (rows, by_column, *along) if sums.size > 1]


def _rows(*arrays: NDArray[Any], keep: Mask | None) -> Iterator[list[_Floats]]:
    """Some rows at a time, with zero for what is masked, filled or not finite in any of the arrays."""
    shape = arrays[0].shape
    matrices = [array.reshape(-1, shape[-1]) for array in arrays]
    kept = None if keep is None else np.broadcast_to(keep, shape).reshape(-1, shape[-1])
    step = max(1, 8 * BLOCK // shape[-1])
    for start in range(0, len(matrices[0]), step):
        blocks = [matrix[start : start + step].astype(np.float64) for matrix in matrices]
        usable: Any = True if kept is None else kept[start : start + step]
        for block in blocks:
            if not max(block.max(), -block.min()) < _FLOAT16_FILL:
                usable = usable & (np.abs(block) < _FILL) & (np.abs(block) != _FLOAT16_FILL)
            spill.note_read(block.nbytes)
        yield blocks if usable is True else [np.where(usable, block, 0) for block in blocks]
