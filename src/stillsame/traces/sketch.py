"""A few numbers that stand for a tensor. Every constant here is part of the file format.

A projection adds up the elements with signs, so the distance between two sketches estimates the L2
distance between the tensors. An element's sign is the product of one sign for each of its indices, taken
from a hash of the index and the length of its axis. So a sketch does not depend on the order of the axes,
and the sketches of a tensor's shards add up to that of the whole.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.core import spill

Floats = NDArray[np.float64]
Words = NDArray[np.uint64]

RESULT_WIDTH = 32
WEIGHT_WIDTH = 4

_SEED = 0x5711_5A3E
_LINEAR_UP_TO = 65536.0
_NAN = 0.5 * _LINEAR_UP_TO
_SMALLEST_FILL = 1e4
_LARGEST = (3.3895313892515355e38, float(np.finfo(np.float32).max), float(np.finfo(np.float64).max))
_BLOCK = 2**16  # elements: a block stays in the cache while it is widened, checked and multiplied
_WIDEST_BLOCK = 2048
_MOST_SAMPLED = 4096


@dataclass(frozen=True, eq=False)
class Sketch:
    row: Floats
    """All of it is a sum over the elements, so the rows of shards can be added."""

    @property
    def norm(self) -> float:
        """Of the ordinary elements: a fill such as -1e9 would swamp it and hide every gap beside it."""
        return math.sqrt(self.row[0])

    @property
    def non_finite(self) -> int:
        return int(self.row[1])

    @property
    def projections(self) -> Floats:
        return self.row[2 : 1 + len(self.row) // 2]

    @property
    def samples(self) -> Floats:
        """Elements from places that depend on the lengths of the axes alone."""
        return self.row[1 + len(self.row) // 2 :]

    @property
    def magnitude(self) -> float:
        """An estimate of the norm, fills included."""
        return _root_mean_square(self.projections)

    def mostly_nan(self, size: int) -> bool:
        """The count takes in infinities, which only the samples tell from NaN."""
        infinite = np.abs(self.samples) == _LINEAR_UP_TO
        return self.non_finite > size / 2 and bool((self.samples == _NAN).sum() > infinite.sum())

    def distance(self, other: Sketch) -> float:
        if self.non_finite != other.non_finite:
            return math.inf
        return _root_mean_square(self.projections - other.projections)


def _root_mean_square(values: Floats) -> float:
    return math.hypot(*values.tolist()) / math.sqrt(len(values))


def sketch(
    data: NDArray[Any],
    width: int = RESULT_WIDTH,
    *,
    order: Sequence[int] | None = None,
    whole: Sequence[int] | None = None,
    start: Sequence[int] | None = None,
) -> Sketch:
    """Of real `data`, or of the shard that lies at `start` in a tensor of shape `whole`.

    `order` gives the sketch of the tensor with its axes in that order, without moving any.
    """
    row = np.zeros(2 + 2 * width)
    if not data.size:
        return Sketch(row)
    whole, start = whole or data.shape, start or (0,) * data.ndim
    words, places, held = [], [], np.ones(width, dtype=bool)
    for length, tie, first, size in zip(whole, ties(whole, order), start, data.shape, strict=True):
        key, place = _axis(length, tie, width)
        indices = np.arange(first, first + size, dtype=np.uint64)
        words.append(_mixed(key + indices) if length > 1 else np.zeros(1, dtype=np.uint64))
        places.append(place - first)
        held &= (places[-1] >= 0) & (places[-1] < size)
    row[: 2 + width] = _sums(data, words, width)
    picked = data[tuple(place[held] for place in places)]
    row[2 + width :][held] = _tamed(np.array(picked, dtype=np.float64, ndmin=1))
    return Sketch(row)


@lru_cache(maxsize=1024)
def _axis(length: int, tie: int, width: int) -> tuple[Words, NDArray[np.int64]]:
    """Its key, and each sample's index on it."""
    key = _mixed(_mixed(np.array([_SEED + length], dtype=np.uint64)) + np.uint64(tie))
    beyond = np.arange(length, length + width, dtype=np.uint64)
    places = _mixed(key + beyond) % np.uint64(length)
    return key, places.astype(np.int64)


def ties(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """For each axis, how many of its length come before it. That is all that tells such axes apart."""
    axes = list(order or range(len(shape)))
    return tuple(
        sum(shape[other] == length > 1 for other in axes[: axes.index(axis)])
        for axis, length in enumerate(shape)
    )


def sample_places(size: int) -> NDArray[np.int64]:
    """All of a small tensor's elements, or some from all over a large one."""
    if size <= _MOST_SAMPLED:
        return np.arange(size, dtype=np.int64)
    return np.sort(_mixed(np.arange(_MOST_SAMPLED, dtype=np.uint64)) % np.uint64(size)).astype(np.int64)


def checksum(data: NDArray[Any]) -> int:
    """The sum of the elements' bits. Exact, where the last digits of a projection depend on the BLAS."""
    if data.dtype.kind != "f":
        return int(data.sum(dtype=np.uint64))
    if data.dtype.itemsize > 4:
        return int(data.astype(np.float64, copy=False).view(np.uint64).sum())
    return int(data.astype(np.float32, copy=False).view(np.uint32).sum(dtype=np.uint64))


def _mixed(words: Words) -> Words:
    """SplitMix64's step. NumPy's own generators may change their streams between versions."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _signs(words: Words, width: int) -> Floats:
    octets = words.astype("<u8").view(np.uint8).reshape(-1, 8)
    return 1.0 - 2.0 * np.unpackbits(octets, axis=1, count=width, bitorder="little")


def _sums(data: NDArray[Any], words: list[Words], width: int) -> Floats:
    # Signs multiply as bits do under xor, so any run of axes folds into one. A squarish matrix needs fewest.
    split = min(range(data.ndim + 1), key=lambda at: math.prod(data.shape[:at]) + math.prod(data.shape[at:]))
    rows, columns = (
        reduce(lambda x, y: (x[:, None] ^ y).ravel(), part, np.zeros(1, dtype=np.uint64))
        for part in (words[:split], words[split:])
    )
    matrix, sums = data.reshape(len(rows), len(columns)), np.zeros(2 + width)
    height = _BLOCK // min(len(columns), _WIDEST_BLOCK)
    down = _signs(rows, width)
    for left in range(0, len(columns), _WIDEST_BLOCK):
        across = _signs(columns[left : left + _WIDEST_BLOCK], width)
        for top in range(0, len(rows), height):
            block = matrix[top : top + height, left : left + _WIDEST_BLOCK].astype(np.float64, order="C")
            spill.note_read(block.nbytes)
            with np.errstate(all="ignore"):
                squares = np.vdot(block, block)
                if not (squares < _SMALLEST_FILL**2 or max(block.max(), -block.min()) < _SMALLEST_FILL):
                    ordinary = block[np.abs(block) < _SMALLEST_FILL]
                    squares = np.vdot(ordinary, ordinary)
                    sums[1] += np.count_nonzero(~np.isfinite(block))
                    block = _tamed(block)
                sums[0] += squares
                sums[2:] += np.einsum("ij,ij->j", block @ across, down[top : top + height])
    return sums


def _tamed(values: Floats) -> Floats:
    """Huge values grow only by their logarithm, so that a sum keeps the digits of those beside them."""
    size = np.abs(values)
    if (size < _LINEAR_UP_TO).all():
        return values
    huge = np.isfinite(size) & (size > _LINEAR_UP_TO)
    # Code fills masked places with its dtype's largest value, so two dtypes spell one mask differently.
    spelled_alike = np.where(np.isin(size[huge], _LARGEST), 2.0**128, size[huge])
    tamed = np.nan_to_num(values, nan=_NAN, posinf=_LINEAR_UP_TO, neginf=-_LINEAR_UP_TO)
    tamed[huge] = np.sign(values[huge]) * _LINEAR_UP_TO * (1 + np.log(spelled_alike / _LINEAR_UP_TO))
    return tamed
