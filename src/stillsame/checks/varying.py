"""Makes other inputs out of the given ones, as valid as those: other values, and other sizes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.comparison.side import Side
from stillsame.core.capabilities.conversion import Axes
from stillsame.core.padding import Mask, Padding
from stillsame.core.values import Array, Tree

Arrays = dict[str, Array]
_SCALE = 4


def input_arrays(side: Side) -> Arrays:
    inputs = side.native.root.inputs.items()
    return {path: leaf for path, leaf in inputs if isinstance(leaf, Array) and leaf.data.ndim}


def other_values(arrays: Arrays) -> Iterator[tuple[str, Tree]]:
    """Each with words for it. Padding varies apart from the values, so that a finding says which did it."""
    masks, lengths = Padding.of(dict(arrays)).masks, row_lengths(arrays)
    free = {
        path: array
        for path, array in arrays.items()
        if path not in lengths and "mask" not in path.lower() and array.data.size
    }
    floats = {path: a.data for path, a in free.items() if a.inexact and np.isfinite(a.data).all()}
    draws = np.random.default_rng(0)
    tokens = {
        path: draws.integers(a.data.min(), a.data.max(), a.data.shape, a.data.dtype, endpoint=True)
        for path, a in free.items()
        if _holds_tokens(a.data)
    }
    made: dict[str, dict[str, NDArray[Any]]] = {
        "other values": {**tokens, **{path: -_SCALE * data for path, data in floats.items()}},
        "small positive values": {path: abs(data) / _SCALE for path, data in floats.items()},
        "no padding": {
            **{path: _as_mask(arrays[path], real, np.ones_like(real)) for path, real in masks.items()},
            **{path: np.full_like(arrays[path].data, full) for path, full in lengths.items()},
        },
        "other padding": {
            **{
                path: _as_mask(arrays[path], real, _padded(real, _uneven(*real.shape), real.shape[1]))
                for path, real in masks.items()
            },
            **{path: _uneven(len(arrays[path].data), full) for path, full in lengths.items()},
        },
    }
    for words, values in made.items():
        if any(not np.array_equal(data, arrays[path].data) for path, data in values.items()):
            yield words, {path: Array(data, arrays[path].dtype) for path, data in values.items()}


def other_sizes(arrays: Arrays, axes: Axes) -> Iterator[tuple[str, Tree]]:
    """Declared axes of one size change together, since they may be one axis of the data."""
    sizes = {arrays[path].data.shape[axis]: None for path, own in axes.items() for axis in own}
    for old in filter(None, sizes):
        for new in filter(None, (old + old // 2 + 1, old // 2)):
            yield f"size {new} in place of {old}", resized(arrays, axes, old, new)


def resized(arrays: Arrays, axes: Axes, old: int, new: int) -> Tree:
    masks, lengths = Padding.of(dict(arrays)).masks, row_lengths(arrays)
    values = {path: array.data for path, array in arrays.items()}
    for path, own in axes.items():
        for axis in (axis for axis in own if arrays[path].data.shape[axis] == old):
            data, places = values[path], np.arange(new) % old
            if path in masks and axis == 1:
                real = masks[path].take(np.arange(len(data)) % len(masks[path]), 0)
                wanted = _padded(real, _rescaled(real.sum(1), old, new), new)
                values[path] = _as_mask(arrays[path], masks[path], wanted)
            elif axis == data.ndim - 1 and old > 1 and data.dtype.kind == "i" and (np.diff(data) == 1).all():
                values[path] = data[..., :1] + np.arange(new)  # positions go on counting
            else:
                values[path] = data.take(places, axis)
    for path in (path for path, full in lengths.items() if full == old):
        values[path] = _rescaled(values[path], old, new)
    return {path: Array(data, arrays[path].dtype) for path, data in values.items()}


def row_lengths(arrays: Arrays) -> dict[str, int]:
    """The inputs that hold a length for each row of another, with the length of a full row."""
    found = {}
    for path, array in arrays.items():
        data = array.data
        if data.ndim != 1 or data.dtype.kind not in "iu" or not data.size or data.min() < 1:
            continue
        shapes = [list(other.data.shape) for other in arrays.values() if len(data) in other.data.shape[:2]]
        for shape in shapes:
            shape.remove(len(data))
        fitting = [size for shape in shapes for size in shape if size >= data.max()]
        if data.max() in fitting or (fitting and "len" in path.lower()):
            found[path] = min(fitting)
    return found


def _holds_tokens(data: NDArray[Any]) -> bool:
    """Positions, segments and offsets are sorted, and orders are permutations. Other draws are not valid."""
    if data.dtype.kind not in "iu" or not data.ndim:
        return False
    later, earlier = data[..., 1:], data[..., :-1]
    permutation = np.array_equal(np.sort(data, axis=None), np.arange(data.size))
    return not (permutation or (later >= earlier).all() or (later <= earlier).all())


def _uneven(rows: int, full: int) -> NDArray[Any]:
    """Falling, as packing needs them, from a full first row."""
    return np.linspace(full, (full + 1) // 2, max(rows, 2)).astype(np.int64)[-rows:]


def _rescaled(lengths: NDArray[Any], old: int, new: int) -> NDArray[Any]:
    return np.maximum(lengths.astype(np.int64) * new // old, 1)


def _padded(like: Mask, lengths: NDArray[Any], width: int) -> Mask:
    """Rows of these lengths, padded on the same side."""
    real: Mask = np.arange(width) < lengths[:, None]
    return real if like[:, 0].all() else real[:, ::-1]


def _as_mask(given: Array, real: Mask, wanted: Mask) -> NDArray[Any]:
    """In the given mask's own convention."""
    mark = given.data[real][0]
    unseen = 0 if mark else -np.inf if given.inexact else 1
    return np.where(wanted, mark, unseen if real.all() else given.data[~real][0]).astype(given.data.dtype)
