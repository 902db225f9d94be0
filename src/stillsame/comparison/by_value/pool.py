"""All the values that one side computed, to be looked up whatever their layout."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.core import spill
from stillsame.core.blocks import blocks
from stillsame.core.gap import measure
from stillsame.core.padding import Padding
from stillsame.core.run import Operator
from stillsame.core.values import Array

Values = NDArray[Any]

_FILL = np.float32(1e30)  # a Python number would overflow beside float16
_SAMPLES = 512
_MOST_AXES = 5
_LEAST_SPREAD = 0.1
# Once sorted, the results of other weights may be this near. With more noise, values must be in place.
_TELLS_IN_ANY_ORDER = 1e-4


def is_informative(value: Array | None) -> bool:
    """Masks, counts and constants agree between any two models, and so prove nothing."""
    if value is None or value.data.dtype.kind != "f" or not value.data.size:
        return False
    sample = _spread_sample(value.data)
    return bool((sample != np.round(sample)).any()) and (value.data.size < 3 or len(np.unique(sample)) > 1)


def varies(values: Values) -> bool:
    """Of informative values. Nearly equal ones show little of any change to what they were made of."""
    sample = _spread_sample(values).astype(np.float64)
    return bool(sample.std() > _LEAST_SPREAD * abs(sample.mean()))


def _spread_sample(values: Values) -> Values:
    flat = values.ravel()
    sample: Values = flat[:: max(1, flat.size // _SAMPLES) | 1]
    spill.note_read(flat.nbytes)
    return sample[np.abs(sample) < _FILL]


class _Bag:
    """An array's values in no order."""

    def __init__(self, values: Values) -> None:
        self.values = values
        squares = self.mass = 0.0
        for (block,) in blocks(values, dtype=np.float64):
            sizes = np.abs(block)
            if not (mass := sizes.sum()) < _FILL:
                mass = (sizes := sizes[sizes < _FILL]).sum()
            squares, self.mass = squares + sizes.dot(sizes), self.mass + float(mass)
        self.norm = math.sqrt(squares)

    @cached_property
    def ordered(self) -> Array:
        values = spill.taken_out(self.values).ravel()
        values.sort()
        return Array(spill.kept(values), "")

    def is_near(self, other: _Bag, distance: float) -> bool:
        # Neither sum can move more than this within that distance, so most are turned away unsorted.
        if abs(self.mass - other.mass) > distance * math.sqrt(self.values.size) + 1e-14 * self.mass:
            return False
        # Sorting can only bring them closer, and most that are near are in one order already.
        if measure(Array(self.values.ravel(), ""), Array(other.values.ravel(), "")).distance <= distance:
            return True
        if distance > _TELLS_IN_ANY_ORDER * self.norm:
            return _is_transposition(self.values, other.values, distance) or _is_transposition(
                other.values, self.values, distance
            )
        return measure(self.ordered, other.ordered).distance <= distance


def _is_transposition(values: Values, other: Values, distance: float) -> bool:
    if not 1 < (other := other.squeeze()).ndim <= _MOST_AXES:
        return False
    order, _ = _best_order(values, other)
    turned = other.transpose(order).reshape(values.shape)
    return measure(Array(values, ""), Array(turned, "")).distance <= distance


def _best_order(values: Values, other: Values) -> tuple[tuple[int, ...], float]:
    """The transposition of `other` that is most like `values`, and how alike they then are."""
    places = np.random.default_rng(0).integers(values.size, size=min(_SAMPLES, 4 * values.size))
    sample = _sampled(values, (), places)
    orders = itertools.permutations(range(other.ndim)) if other.ndim <= _MOST_AXES else [()]
    likeness = {order: _likeness(sample, _sampled(other, order, places)) for order in orders}
    return max(likeness.items(), key=lambda entry: entry[1])


@dataclass(frozen=True)
class Counterpart:
    index: int
    order: tuple[int, ...]
    """The transposition that, with a reshape, gives it the other side's layout."""
    likeness: float


class ValueIndex:
    def __init__(self, operators: list[Operator], noise: list[float], padding: Padding) -> None:
        """`noise`: for each operator, the relative gap that rounding may leave in its result."""
        self.operators, self.noise, self.padding = operators, noise, padding
        self._most_noise = max(noise, default=0.0)
        self._by_size: dict[int, list[int]] = defaultdict(list)
        self._bags: dict[tuple[int, bool], list[tuple[float, int, _Bag]]] = defaultdict(list)
        for index, operator in enumerate(operators):
            if operator.value is not None and is_informative(operator.value):
                self._by_size[operator.value.data.size].append(index)
                for masked, bag in self._bags_of(operator.value):
                    self._bags[bag.values.size, masked].append((bag.norm, index, bag))
        for bags in self._bags.values():
            bags.sort(key=lambda entry: entry[:2])

    def _bags_of(self, value: Array) -> Iterator[tuple[bool, _Bag]]:
        yield False, _Bag(value.data)
        if (keep := self.padding.keep(value)) is not None:
            yield True, _Bag(spill.kept(value.data[np.broadcast_to(keep, value.data.shape)]))

    def find(self, values: Values, noise: float) -> list[int]:
        """The operators that gave these values, in any order, to within rounding."""
        for masked, bag in self._bags_of(Array(values, "")):
            bags = self._bags.get((bag.values.size, masked), [])
            reach = (noise + self._most_noise) * bag.norm
            low = bisect.bisect_left(bags, bag.norm - reach, key=lambda entry: entry[0])
            near = itertools.takewhile(lambda entry: entry[0] <= bag.norm + reach, bags[low:])  # noqa: B023
            found = [i for _, i, other in near if bag.is_near(other, (noise + self.noise[i]) * bag.norm)]
            if found:
                return sorted(found)
        return []

    def counterparts(self, values: Values, among: Iterable[int]) -> list[Counterpart]:
        """Of those operators, the ones with as many values: each in its best layout, the most alike first."""
        sized = sorted(set(among).intersection(self._by_size.get(values.size, ())))
        found = [Counterpart(index, *_best_order(values, self.values(index))) for index in sized]
        return sorted(found, key=lambda counterpart: -counterpart.likeness)

    def values(self, index: int) -> Values:
        value = self.operators[index].value
        assert value is not None
        return value.data

    def arranged(self, counterpart: Counterpart, shape: tuple[int, ...]) -> Values:
        return self.values(counterpart.index).transpose(counterpart.order or None).reshape(shape)


def _sampled(values: Values, order: tuple[int, ...], places: Values) -> Values:
    turned = values.transpose(order) if order else values
    return np.asarray(turned[np.unravel_index(places, turned.shape)]) if turned.ndim else turned.ravel()


def _likeness(x: Values, y: Values) -> float:
    """The size of their correlation."""
    usable = (np.abs(x) < _FILL) & (np.abs(y) < _FILL)
    if not usable.any():
        return 0.0
    x, y = (side[usable].astype(np.float64) - side[usable].mean(dtype=np.float64) for side in (x, y))
    spread = math.sqrt((x * x).sum() * (y * y).sum())
    return abs(float((x * y).sum())) / spread if spread else 0.0
