"""Finds how the result of one side is made of the other's. Live runs, graphs and traces all ask here."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.comparison.clues import orders, scales
from stillsame.comparison.clues.relation import MOST_LEFT, Pair, Relation, index_name, stretches
from stillsame.core.fits import Floats
from stillsame.wording import count

# Fitting holds several float64 copies, so a larger array is thinned.
_MOST_VALUES = 2**20
_SMALLEST_FILL = 1e4
_WIDEST_BORDER = 3


def relation_between(
    x: NDArray[Any], y: NDArray[Any], keep: NDArray[np.bool_] | None = None, *, of_weights: bool = False
) -> Relation | None:
    """How `y` is made of `x`, where `keep` is true. None if nothing plain explains their gap."""
    found = _relation(x, y, keep)
    if found and of_weights:  # their axes are no positions, and they have no bias
        words = found.words.replace(scales.AS_A_BIAS, "").replace("position", "slice")
        return replace(found, words=words.replace("channel", "column" if x.ndim == 2 else "slice"))
    return found


def _relation(x: NDArray[Any], y: NDArray[Any], keep: NDArray[np.bool_] | None) -> Relation | None:
    if not (x.size and y.size and x.ndim and y.ndim) or "c" in (x.dtype.kind, y.dtype.kind):
        return None
    with np.errstate(all="ignore"):
        if x.shape != y.shape:
            small = max(x.size, y.size) <= _MOST_VALUES
            return orders.of_other_shapes(_finite(x), _finite(y)) if small else None
        counts = np.broadcast_to(True if keep is None else keep, x.shape)
        if x.size > _MOST_VALUES:
            return _in_sample(x, y, counts)
        pair = _pair(x, y, counts)
        if pair is None:
            return None
        return (
            scales.whole(pair)
            or orders.reordered(pair, _finite(x), _finite(y))
            or scales.clamped(pair)
            or _at_border(pair)
            or _in_part(pair)
            or scales.in_groups(pair)
            or orders.shifted(pair)
        )


def relation_in_samples(x: Floats, y: Floats) -> Relation | None:
    """From a few values that were taken at the same places, which show only what holds for all."""
    x, y = np.unique(np.stack([x, y]), axis=1)
    with np.errstate(all="ignore"):
        pair = _pair(x, y, np.ones(x.shape, dtype=bool))
        found = scales.whole(pair) if pair else None
    return found and replace(found, words=f"{found.words} (in a sample of {x.size} values)")


def _finite(values: NDArray[Any]) -> Floats:
    return np.nan_to_num(values.astype(np.float64), nan=0, posinf=0, neginf=0)


def _pair(x: NDArray[Any], y: NDArray[Any], counts: NDArray[np.bool_]) -> Pair | None:
    """None if no gap is left to explain, or only one side has a NaN or infinity somewhere."""
    x, y = x.astype(np.float64), y.astype(np.float64)
    if (np.isfinite(x) != np.isfinite(y))[counts].any():
        return None
    counts = counts & np.isfinite(x) & ~((x == y) & (np.abs(x) >= _SMALLEST_FILL))
    pair = Pair(np.where(counts, x, 0), np.where(counts, y, 0), counts)
    return pair if (pair.x != pair.y).any() else None


def _in_sample(x: NDArray[Any], y: NDArray[Any], counts: NDArray[np.bool_]) -> Relation | None:
    while x.size > _MOST_VALUES:
        thinned = (slice(None),) * int(np.argmax(x.shape)) + (slice(None, None, 3),)
        x, y, counts = x[thinned], y[thinned], counts[thinned]
    pair = _pair(x, y, counts)
    found = (scales.whole(pair) or scales.clamped(pair) or scales.in_groups(pair)) if pair else None
    return found and replace(found, words=f"{found.words} (in a sample of {x.size:,} values)", offsets=None)


_PART_ADVICE = {
    "row": "Look at what sets these rows apart, such as their padding or their values.",
    "position": "Look at what sets these positions apart: a mask, a window, padding or an index range.",
}
_AFTER_THE_FIRST = Relation(
    "part",
    "agrees with that of {a} only at the first position",
    "In causal attention the first position sees only itself, so look at the scores: their scale, the mask "
    "and the position encoding.",
    {"axes": [1]},
)


def _at_border(pair: Pair) -> Relation | None:
    """Of images, with their channels first or last."""
    gaps = np.abs(pair.y - pair.x)
    for axes in ((2, 3), (1, 2)) if gaps.ndim == 4 else ():
        others = tuple(axis for axis in range(4) if axis not in axes)
        differs, sizes = gaps.max(others) > MOST_LEFT**2 * gaps.max(), np.abs(pair.x).max(others)
        rows, columns = (np.minimum(np.arange(n), np.arange(n)[::-1]) for n in differs.shape)
        depth = np.minimum.outer(rows, columns)
        width = int(depth[differs].max()) + 1
        on_two_sides = differs.any(0).sum() > 2 * width and differs.any(1).sum() > 2 * width
        if on_two_sides and sizes[depth >= width].any() and width <= _WIDEST_BORDER:
            words = f"differs from that of {{a}} only at the border, {count(width, 'pixel')} wide"
            advice = "Make the padding the same: its size, its padding_mode, and whether padded values count."
            return Relation("border", words, advice, {"axes": list(axes), "width": width})
    return None


def _in_part(pair: Pair) -> Relation | None:
    """Some slices differ, and the others do not. Those that differ may have a relation of their own."""
    ndim, told, axes, only_first = pair.x.ndim, [], {}, False
    for axis, length in enumerate(pair.x.shape):
        others = tuple(other for other in range(ndim) if other != axis)
        gaps, sizes = np.abs(pair.y - pair.x).max(others), np.abs(pair.x).max(others)
        differs = gaps > MOST_LEFT**2 * gaps.max()
        # A slice that is zero or tiny agrees under any factor, and a gap that fades has no edge.
        agrees = ~differs & (sizes > MOST_LEFT * np.median(sizes[differs]))
        if agrees.any() and gaps[~differs].max() <= MOST_LEFT * gaps[differs].min():
            places, name = np.flatnonzero(differs), index_name(axis, ndim)
            if len(places) == length - 1 > 2:  # one that agrees tells little, unless it is the first token
                only_first |= name == "position" and bool(agrees[0]) and ndim == 3
                continue
            told.append(f"{name}{'s' * (len(places) > 1)} {stretches(places)} of {length:,} (axis {axis})")
            axes[axis], pair = name, pair.part(places, axis)
    if not told:
        return (scales.in_groups(pair) or orders.shifted(pair) or _AFTER_THE_FIRST) if only_first else None
    words = f"differs from that of {{a}} only in {', and there only in '.join(told)}"
    advice = _PART_ADVICE.get([*axes.values()][-1], "Look at the weights or the slice that make just these.")
    inner = scales.whole(pair) or orders.reordered(pair, pair.x, pair.y) or scales.in_groups(pair)
    if inner is None:
        return Relation("part", words, advice, {"axes": list(axes)})
    facts = {"axes": list(axes), "there": {"how": inner.how, **inner.facts}}
    return Relation("part", f"{words}, where it {inner.words}", inner.advice, facts)
