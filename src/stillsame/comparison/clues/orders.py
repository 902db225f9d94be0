"""Relations in which the values stay and only their places change."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.comparison.clues.relation import MOST_LEFT, Pair, Relation, index_name
from stillsame.core.fits import Axes, Floats, matching_order
from stillsame.wording import count

_MOST_AXES = 5
_FEWEST_VALUES = 4
# Sorted, any two large samples of one distribution are close. Only rounding is this close.
_SAME_WHEN_SORTED = 1e-6
_SHIFTS = (1, -1, 2, -2)
_TRANSPOSE = "Look for a transpose or permute that only one side has."


def of_other_shapes(x: Floats, y: Floats) -> Relation | None:
    """For two arrays that do not have one shape."""

    def same(made: Floats, other: Floats) -> bool:
        varied = made.size >= _FEWEST_VALUES and made.std() > 0
        return bool(varied and np.linalg.norm(made - other) <= MOST_LEFT**2 * np.linalg.norm(other))

    if x.size == y.size and same(x.reshape(y.shape), y):
        words = "holds the values of {a} in the same order"
        return Relation("reshaped", words, "Look for a reshape, squeeze or keepdim that only one side has.")
    for axes in _transpositions(x) if x.size == y.size else ():
        if same(x.transpose(axes).reshape(y.shape), y):
            return _transposed(x.shape, axes, y.shape)
    other = [axis for axis in range(x.ndim) if x.shape[axis] != y.shape[axis]] if x.ndim == y.ndim else []
    for axis in other if len(other) == 1 else ():
        short, long = sorted((x, y), key=np.size)
        kept, whole = short.shape[axis], long.shape[axis]
        for end, places in (("last", range(kept)), ("first", range(whole - kept, whole))):
            if same(long.take(places, axis), short):
                verb = "without the" if short is y else "with an extra"
                cut = count(whole - kept, index_name(axis, x.ndim))
                words = f"is that of {{a}} {verb} {end} {cut} (axis {axis})"
                advice = "Look for a slice, crop or padding that only one side has."
                return Relation("cut", words, advice, {"axis": axis})
    return None


def reordered(pair: Pair, x: Floats, y: Floats) -> Relation | None:
    """`x` and `y` are the pair with its padding, which may have moved too."""
    apart = float(np.linalg.norm(np.sort(x, axis=None) - np.sort(y, axis=None)))
    if x.size < _FEWEST_VALUES or apart > MOST_LEFT * np.linalg.norm(x - y):
        return None
    for guess in _guesses(x, y):
        if guess.reorder and pair.fits(guess.reorder(x)):
            return guess
    if x.ndim > 2 and pair.fits(_rows_as_in(x, y)):
        words = "holds the same rows as that of {a}, each example in an order of its own"
        return Relation("permuted", words, _SORTING, {"axis": x.ndim - 2})
    if apart > _SAME_WHEN_SORTED * np.linalg.norm(x):
        return None
    return Relation("permuted", "holds the same values as that of {a}, in a different order", _TRANSPOSE)


def shifted(pair: Pair) -> Relation | None:
    """What moves in at the edge is new, so these are not the same values."""
    for axis, step in itertools.product(range(pair.x.ndim), _SHIFTS):
        length = pair.x.shape[axis]
        if length > 2 * abs(step) + 1:
            inner = np.arange(max(step, 0), length + min(step, 0))
            both = pair.counts & np.roll(pair.counts, step, axis)
            part = Pair(pair.x, pair.y, both).part(inner, axis)
            if (part.x != part.y).mean() > 0.5 and part.fits(pair.x.take(inner - step, axis)):
                moved = f"{count(abs(step), index_name(axis, pair.x.ndim))} {'on' if step > 0 else 'back'}"
                advice = "Look for an index, a slice or a padding that is off by that much."
                words = f"is that of {{a}} moved {moved} (axis {axis})"
                return Relation("shifted", words, advice, {"axis": axis, "step": step})
    return None


_SORTING = "Look for a sort, top-k or index that orders them differently. If the order is free, sort both."


def _guesses(x: Floats, y: Floats) -> Iterator[Relation]:
    """The plainest first."""
    for axes in _transpositions(x):
        yield _transposed(x.shape, axes, x.shape)
    for axis in (axis for axis, length in enumerate(x.shape) if length > 1):
        ours, theirs = [_marks(np.moveaxis(side, axis, 0).reshape(x.shape[axis], -1)) for side in (x, y)]
        for order, words, advice in _orders(ours, theirs, index_name(axis, x.ndim)):
            words = f"{words} (axis {axis})"
            yield Relation("permuted", words, advice, {"axis": axis}, reorder=partial(_taken, order, axis))
    for axes in _transpositions(x):
        before = tuple(x.shape[axis] for axis in axes)
        words = f"is that of {{a}} reshaped to {list(before)} and then transposed"
        advice = "One side reshapes where it must transpose: a reshape does not move the values."
        yield Relation("transposed", words, advice, reorder=partial(_turned_back, before, axes))


def _orders(ours: Floats, theirs: Floats, name: str) -> Iterator[tuple[NDArray[np.intp], str, str]]:
    """Patterns are tried as such, since equal slices, as a ReLU makes, leave the order open."""
    length, has = len(ours), f"has the {name}s of {{a}}"
    places, apart = np.arange(length), np.linalg.norm(ours - theirs)
    patterns = [(places[::-1], f"{has} in reverse order", "Look for a flip that only one side has.")]
    step = int(np.argmax(theirs) - np.argmax(ours)) % length
    advice = "Look for a roll, or for parts that are split or joined in a different order."
    words = f"{has} with the two halves swapped" if 2 * step == length else f"{has} rolled by {step}"
    patterns.append((np.roll(places, step), words, advice))
    for rows in (rows for rows in range(2, length) if length % rows == 0):
        block = f"[{rows}, {length // rows}]"
        words = f"{has} in a different order: a block of {block} is flattened as [{length // rows}, {rows}]"
        advice = "Transpose before the flatten or reshape, or reorder the weights that read this."
        patterns.append((places.reshape(rows, -1).T.ravel(), words, advice))
    advice = "Keep their order when converting, or reorder what reads them too."
    advice = advice if name == "channel" else _SORTING
    patterns.append((matching_order(ours, theirs), f"{has} in a different order", advice))
    yield from (found for found in patterns if np.linalg.norm(ours[found[0]] - theirs) < MOST_LEFT * apart)


def _marks(rows: Floats) -> Floats:
    """A number for each row that tells it from the others. Sums would not, as normalised rows have one."""
    return np.asarray(rows @ np.random.default_rng(0).uniform(0.5, 1.5, rows.shape[-1]))


def _rows_as_in(x: Floats, y: Floats) -> Floats:
    return np.take_along_axis(x, matching_order(_marks(x), _marks(y))[..., None], -2)


def _transpositions(x: Floats) -> Iterator[Axes]:
    """Those that move values, which an axis of length one does not."""
    seen = {tuple(axis for axis in range(x.ndim) if x.shape[axis] > 1)}
    orders = itertools.permutations(range(x.ndim)) if x.ndim <= _MOST_AXES else ()
    for axes in sorted(orders, key=lambda axes: sum(axis != place for place, axis in enumerate(axes))):
        if (moving := tuple(axis for axis in axes if x.shape[axis] > 1)) not in seen:
            seen.add(moving)
            yield axes


def _transposed(shape: Axes, axes: Axes, result: Axes) -> Relation:
    moved = [axis for place, axis in enumerate(axes) if axis != place]
    how = f"axes {moved[1]} and {moved[0]} swapped" if len(moved) == 2 else f"its axes permuted to {axes}"
    reshaped = tuple(shape[axis] for axis in axes) != result
    return Relation(
        "transposed",
        f"is that of {{a}} with {how}" + f", and then reshaped to {list(result)}" * reshaped,
        _TRANSPOSE + " A reshape does not move the values." * reshaped,
        {"axes": list(axes)},
        reorder=lambda values: values.transpose(axes).reshape(result),
    )


def _taken(order: NDArray[np.intp], axis: int, values: NDArray[Any]) -> NDArray[Any]:
    return values.take(order, axis)


def _turned_back(shape: Axes, axes: Axes, values: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(shape).transpose(np.argsort(axes))
