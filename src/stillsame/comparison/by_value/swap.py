"""Where no named cause fits: put the other side's own result in, at the first place that has one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from stillsame.comparison.by_value.pool import Counterpart, Values, is_informative
from stillsame.comparison.by_value.site import Region, Rename, Slip
from stillsame.core.run import INPUT, Operator
from stillsame.core.runner import Edits, Rewrite, Seen
from stillsame.core.values import Array
from stillsame.wording import listing

# Below this correlation, one array is no more another's counterpart than any of its size.
LEAST_LIKENESS = 0.3
_MOST_NAMED = 5
_MOST_NEXT_STEPS = 4


def described(
    at: int, ours: list[Operator], theirs: list[Operator], edits: Callable[[Rename], Edits]
) -> Slip:
    """A difference with no name, told by the operators that each side runs there."""
    names = [
        list(dict.fromkeys(op.key.name for op in side if not op.view and op.key.name != INPUT))
        for side in (ours, theirs)
    ]
    told = [listing(some, limit=_MOST_NAMED) or "nothing" for some in names]
    runs = f"{{ours}} runs {told[0]} and {{theirs}} runs {told[1]}"
    if told[0] == told[1]:
        runs = f"both run {told[0]}" if names[0] else "both only reshape or slice"
    return Slip(
        "computation",
        f"from equal values, {runs}, with different results",
        "Give these steps the same weights on both sides, and their operands in the same order.",
        at,
        edits,
        evidence={"operators": names[0], "other_operators": names[1]},
        operators=(ours, theirs),
    )


class Swap:
    def __init__(self, region: Region, index: int, counterpart: Counterpart) -> None:
        self._region, self.index, self.counterpart = region, index, counterpart
        self.values = region.pool.arranged(counterpart, region.graph.values(index).shape)
        self._past_anchor: int | None = None
        self.changed: set[str] = set()
        """The modules where a result was really replaced, in any run so far."""

    def slip(self) -> Slip:
        region = self._region
        ours = [region.graph.operators[i] for i in sorted({*region.suspects, self.index}) if i <= self.index]
        theirs = [region.pool.operators[i] for i in unmatched_ancestors(region, self.counterpart.index)]
        start, end = (region.graph.operators[i].key.path for i in (min(region.first, self.index), self.index))
        slip = described(self.index, ours, theirs, self.edits)
        return replace(
            slip, where=start, evidence={**slip.evidence, **({"up_to": end} if end != start else {})}
        )

    def suits(self, rename: Rename) -> bool:
        """It is worth making in that other block."""
        return True

    def edits(self, rename: Rename) -> Edits:
        key = self._region.graph.operators[self.index].key
        return Edits(rewrites={key._replace(path=rename(key.path)): Rewrite(result=self._nearest)})

    def _nearest(self, seen: Seen) -> Values:
        """In another block or call, the other side's result that stands where the counterpart does here."""
        region, pool = self._region, self._region.pool
        operator = region.graph.operators[self.index]
        if seen.call.key == (operator.key.path, operator.occurrence):
            anchor = self._anchor(seen)
            self._past_anchor = None if anchor is None else self.counterpart.index - anchor
            return self.values
        if pool.find(seen.value, region.graph.noise[self.index]):
            return seen.value
        best = self._by_position(seen) or self._by_likeness(seen)
        if best is None:
            return seen.value
        self.changed.add(seen.call.key.path)
        return pool.arranged(best, seen.value.shape)

    def _anchor(self, seen: Seen) -> int | None:
        """Where the other side has what this operator, or else its module, was given."""
        noise = self._region.graph.noise[self.index]
        given = (leaf for leaf in (seen.operand, *seen.call.inputs.values()) if isinstance(leaf, Array))
        found = (self._region.pool.find(leaf.data, noise) for leaf in given if is_informative(leaf))
        return next((matches[0] for matches in found if matches), None)

    def _by_position(self, seen: Seen) -> Counterpart | None:
        operators = self._region.pool.operators
        if self._past_anchor is None or (anchor := self._anchor(seen)) is None:
            return None
        index = anchor + self._past_anchor
        if not 0 <= index < len(operators) or (value := operators[index].value) is None:
            return None
        first = operators[self.counterpart.index]
        fits = value.data.size == seen.value.size and value.data.ndim == len(self.counterpart.order)
        return (
            replace(self.counterpart, index=index)
            if fits and operators[index].key[1] == first.key[1]
            else None
        )

    def _by_likeness(self, seen: Seen) -> Counterpart | None:
        operators, start = self._region.pool.operators, self.counterpart.index
        name = operators[start].key.name
        later = (i for i in range(start + 1, len(operators)) if operators[i].key.name == name)
        best = next(iter(self._region.pool.counterparts(seen.value, later)), None)
        return best if best and best.likeness >= LEAST_LIKENESS else None


def swaps(region: Region) -> Iterator[Swap]:
    """In execution order, side branches first. For the first operator also guesses by position alone."""
    graph = region.graph
    feeding = [p for p in graph.operators[region.first].parents if p in region.lost]
    places = [graph.producer(index) for index in (*feeding, *region.window) if graph.informative[index]]
    for index in (i for i in dict.fromkeys(places) if graph.informative[i] and graph.operators[i].parents):
        # A step that the other side lacks has its own operand for counterpart.
        operands = {match for parent in graph.operators[index].parents for match in graph.matches(parent)}
        found = [
            c for c in region.counterparts(index) if c.index in operands or c.index not in graph.matched_there
        ]
        distinct = {round(c.likeness, 9): c for c in reversed(found) if c.likeness >= LEAST_LIKENESS}
        guesses = [distinct[likeness] for likeness in sorted(distinct, reverse=True)[:2]]
        if index == region.first:
            guesses += _next_steps(region, [c for c in found if c.index not in operands], operands)
        for counterpart in {(c.index, c.order): c for c in guesses}.values():
            yield Swap(region, index, counterpart)


def _next_steps(region: Region, found: list[Counterpart], operands: set[int]) -> Iterator[Counterpart]:
    """What the other side computes next from the agreed values, however little it resembles this result."""
    graph, pool = region.graph, region.pool
    # Where likeness cannot tell the layout, that of the agreed values is the best guess.
    agreed = [parent for parent in graph.operators[region.first].parents if graph.matches(parent)]
    layouts = [c.order for parent in agreed for c in pool.counterparts(graph.values(parent), operands)[:1]]
    later = [c for c in found if c.index >= min(operands, default=0) and not pool.operators[c.index].view]
    for counterpart in sorted(later, key=lambda c: c.index)[:_MOST_NEXT_STEPS]:
        axes = pool.values(counterpart.index).ndim
        if counterpart.likeness < LEAST_LIKENESS:
            order = next((order for order in layouts if len(order) == axes), tuple(range(axes)))
            counterpart = replace(counterpart, order=order)
        yield counterpart


def unmatched_ancestors(region: Region, end: int) -> list[int]:
    found, waiting = set(), [end]
    while waiting:
        index = waiting.pop()
        if index not in found and index not in region.graph.matched_there and index in region.nearby_there:
            found.add(index)
            waiting += region.pool.operators[index].parents
    return sorted(found)
