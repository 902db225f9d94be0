"""One side's operators, each marked by whether the other side computes its result too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from stillsame.comparison.by_value.pool import ValueIndex, Values, is_informative, varies
from stillsame.core.gap import measure
from stillsame.core.run import INPUT, Operator, OperatorKey, Run
from stillsame.core.values import Array, same_leaf

Identity = tuple[OperatorKey, int]
"""Names an operator across runs of one model."""

# A match with a smaller share of an earlier result's values is a summary of it, and does not clear it.
_LEAST_SHARE = 0.5
# Masks and position tables take fewer steps, and are tried as causes where they are used.
_LONGEST_SIDE_BRANCH = 16


def identity(operator: Operator) -> Identity:
    return operator.key, operator.occurrence


def measured_noise(run: Run, again: Run, slack: float) -> dict[Identity, float]:
    """The relative gap at each operator between two runs that differ by noise alone."""
    others = {identity(operator): operator.value for operator in again.operators}
    noise = {}
    for operator in run.operators:
        other = others.get(identity(operator))
        if (
            operator.value
            and other
            and not operator.view
            and (gap := measure(operator.value, other).relative) < 1
        ):
            noise[identity(operator)] = slack * gap
    return noise


def noise_along(operators: list[Operator], measured: dict[Identity, float], floor: float) -> list[float]:
    """An operator that was not measured carries the noise of its operands."""
    noise: list[float] = []
    for operator in operators:
        inherited = max((noise[parent] for parent in operator.parents), default=floor)
        noise.append(measured[identity(operator)] + floor if identity(operator) in measured else inherited)
    return noise


class Graph:
    def __init__(self, run: Run, noise: dict[Identity, float], floor: float, pool: ValueIndex) -> None:
        self.run, self.operators, self._pool = run, run.operators, pool
        self.noise = noise_along(self.operators, noise, floor)
        self.places = {identity(operator): index for index, operator in enumerate(self.operators)}
        self._matches: dict[int, list[int]] = {}

    def values(self, index: int) -> Values:
        value = self.operators[index].value
        assert value is not None
        return value.data

    @cached_property
    def informative(self) -> list[bool]:
        return [is_informative(operator.value) for operator in self.operators]

    def matches(self, index: int) -> list[int]:
        """The other side's operators that give the same values."""
        if index not in self._matches:
            found = self.informative[index] and self._pool.find(self.values(index), self.noise[index])
            self._matches[index] = found or []
        return self._matches[index]

    @cached_property
    def matched_there(self) -> set[int]:
        return {match for index in range(len(self.operators)) for match in self.matches(index)}

    @cached_property
    def settled(self) -> set[int]:
        """Matched, or on the way to a match: what a fused or folded layer hides is not at fault."""
        return self.ancestors(index for index in range(len(self.operators)) if self.matches(index))

    def ancestors(self, starts: Iterable[int]) -> set[int]:
        """With the starts themselves."""
        found = set(starts)
        for index in reversed(range(max(found, default=-1) + 1)):
            if index in found:
                found.update(self.operators[index].parents)
        return found

    def descendants(self, starts: Iterable[int]) -> set[int]:
        """With the starts themselves."""
        found = set(starts)
        for index in range(min(found, default=len(self.operators)), len(self.operators)):
            if not found.isdisjoint(self.operators[index].parents):
                found.add(index)
        return found

    def producer(self, index: int) -> int:
        """The operator that computed these values, before any view of them."""
        while self.operators[index].view and self.operators[index].parents:
            index = self.operators[index].parents[0]
        return index

    def users(self, index: int) -> Iterator[Operator]:
        """The operators that compute something from its values."""
        later = (operator for operator in self.operators[index:] if not operator.view)
        return (operator for operator in later if index in map(self.producer, operator.parents))

    def origin(self, index: int) -> int:
        """Of a matched operator: the first to have its values, before any copy of them."""
        own = set(self.matches(index))
        while earlier := [p for p in self.operators[index].parents if own.intersection(self.matches(p))]:
            index = earlier[0]
        return index

    def only_moves(self, index: int) -> bool:
        """It copies values into another order, so it matches whatever its operand does, right or wrong."""
        operator, own = self.operators[index], set(self.matches(index))
        sources = {self.producer(parent) for parent in operator.parents}
        if operator.view or len(sources) != 1 or own.isdisjoint(self.matches(source := sources.pop())):
            return False
        before, after = self.values(source).ravel(), self.values(index).ravel()
        return before.size == after.size and not np.allclose(before, after, rtol=1e-2)

    def lost(self, outputs: Iterable[str]) -> list[int]:
        """What those outputs are made of, back to where the sides are known to agree."""
        ends = [end for path in outputs if (end := self.maker_of(self.run.outputs[path])) is not None]
        found, waiting = set(), ends or list(range(len(self.operators))[-1:])
        while waiting:
            index = waiting.pop()
            if index not in found and not self.matches(index) and not self._is_cleared_later(index):
                found.add(index)
                waiting += self.operators[index].parents
        return sorted(found)

    def _is_cleared_later(self, index: int) -> bool:
        """A norm's variance or a saturated gate can agree though what it is made of does not."""
        if not self.informative[index]:
            return index in self.settled
        return _LEAST_SHARE * self.values(index).size <= self._largest_later_match[index]

    @cached_property
    def _largest_later_match(self) -> list[int]:
        """For each operator, the size of the largest matched result that depends on it and varies."""
        sizes = [0] * len(self.operators)
        for index in reversed(range(len(sizes))):
            if self.matches(index) and varies(values := self.values(index)):
                sizes[index] = max(sizes[index], values.size)
            for parent in self.operators[index].parents:
                sizes[parent] = max(sizes[parent], sizes[index])
        return sizes

    def maker_of(self, leaf: object) -> int | None:
        if not isinstance(leaf, Array):
            return None
        for index in reversed(range(len(self.operators))):
            value = self.operators[index].value
            if value and value.data.shape == leaf.data.shape and same_leaf(value, leaf):
                return index
        return None

    def frontier(self, lost: list[int]) -> Iterator[int]:
        """Lost operators that work on agreed data and on nothing else that depends on it."""
        inputs = [index for index, operator in enumerate(self.operators) if operator.key.name == INPUT]
        from_inputs = self.descendants(inputs)
        agreed = {index for index in from_inputs if self.matches(index)}
        on_path = self.descendants(agreed).intersection(lost)
        first = [index for index in sorted(on_path) if on_path.isdisjoint(self.operators[index].parents)]
        yield from sorted([*first, *self._unagreed_branches(from_inputs.intersection(lost) - on_path, first)])
        if not first:  # nothing agrees, not even the first lookup
            worth = [index for index in lost if self.informative[index]] or lost
            yield from [index for index in worth if index in from_inputs][:1] or worth[:1]

    def _unagreed_branches(self, apart: set[int], joins: list[int]) -> Iterator[int]:
        """The starts of long branches that differ from their first lookup on, as one of two encoders may."""
        for join in joins:
            branch = sorted(i for i in self.ancestors([join]) & apart if self.informative[i])
            if sum(not self.operators[index].view for index in branch) > _LONGEST_SIDE_BRANCH:
                apart = apart.difference(branch)
                yield branch[0]
