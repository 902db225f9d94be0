"""Where no named cause fits: put the other side's own result in, at the first place that has one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from stillsame.backends.protocol import Edits, Rewrite, Seen
from stillsame.judge.ports.pool import Counterpart, Values
from stillsame.judge.ports.site import Rename, Site, Variant
from stillsame.trace.operators import Operator
from stillsame.wording import listing

# Below this correlation, one array is no more another's counterpart than any of its size.
_LEAST_LIKENESS = 0.3
_MOST_NAMED = 5


def described(
    at: int, ours: list[Operator], theirs: list[Operator], edits: Callable[[Rename], Edits]
) -> Variant:
    """A difference with no name, told by the operators that each side runs there."""
    names = [list(dict.fromkeys(op.key.name for op in side if not op.view)) for side in (ours, theirs)]
    told = [listing(some, limit=_MOST_NAMED) or "nothing" for some in names]
    return Variant(
        "computation",
        f"from equal values, {{ours}} runs {told[0]} and {{theirs}} runs {told[1]}, with other results",
        "Compare the code and the weights of these steps on the two sides.",
        at,
        edits,
        evidence={"operators": names[0], "other_operators": names[1]},
    )


class StandIn:
    def __init__(self, site: Site, index: int, counterpart: Counterpart) -> None:
        self._site, self.index, self._counterpart = site, index, counterpart
        self.values = site.pool.arranged(counterpart, site.graph.values(index).shape)
        self.changed: set[str] = set()
        """The modules where a result was really replaced, in any run so far."""

    def variant(self) -> Variant:
        site = self._site
        ours = [site.graph.operators[i] for i in sorted(site.suspects) if i <= self.index]
        theirs = [site.pool.operators[i] for i in _unmatched_ancestors(site, self._counterpart.index)]
        start, end = (site.graph.operators[i].key.path for i in (min(site.first, self.index), self.index))
        variant = described(self.index, ours, theirs, self._edits)
        return replace(
            variant, where=start, evidence={**variant.evidence, **({"up_to": end} if end != start else {})}
        )

    def _edits(self, rename: Rename) -> Edits:
        key = self._site.graph.operators[self.index].key
        return Edits(rewrites={key._replace(path=rename(key.path)): Rewrite(result=self._nearest)})

    def _nearest(self, seen: Seen) -> Values:
        """In another block or call, the most alike of the other side's results of that operator."""
        site, pool = self._site, self._site.pool
        operator = site.graph.operators[self.index]
        if seen.call.key == (operator.key.path, operator.occurrence):
            return self.values
        if pool.find(seen.value, site.graph.noise[self.index]):
            return seen.value
        name = pool.operators[self._counterpart.index].key.name
        later = (
            i
            for i in range(self._counterpart.index + 1, len(pool.operators))
            if pool.operators[i].key.name == name
        )
        best = next(iter(pool.counterparts(seen.value, later)), None)
        if best is None or best.likeness < _LEAST_LIKENESS:
            return seen.value
        self.changed.add(seen.call.key.path)
        return pool.arranged(best, seen.value.shape)


def stand_ins(site: Site) -> Iterator[StandIn]:
    """In execution order, side branches first. For the first operator also a guess by position alone."""
    graph = site.graph
    feeding = [p for p in graph.operators[site.first].parents if p in site.lost]
    places = [graph.producer(index) for index in (*feeding, *site.window) if graph.informative[index]]
    for index in (i for i in dict.fromkeys(places) if graph.informative[i] and graph.operators[i].parents):
        # A step that the other side lacks has its own operand for counterpart.
        operands = {match for parent in graph.operators[index].parents for match in graph.matches(parent)}
        found = [
            c for c in site.counterparts(index) if c.index in operands or c.index not in graph.matched_there
        ]
        distinct = {round(c.likeness, 9): c for c in reversed(found) if c.likeness >= _LEAST_LIKENESS}
        for likeness in sorted(distinct, reverse=True)[:2]:
            yield StandIn(site, index, distinct[likeness])
        fresh = [c for c in found if c.index not in operands and c.index >= min(operands, default=0)]
        if index == site.first and fresh:
            nearest = min(fresh, key=lambda counterpart: counterpart.index)
            yield StandIn(
                site, index, Counterpart(nearest.index, tuple(range(site.pool.values(nearest.index).ndim)), 0)
            )


def _unmatched_ancestors(site: Site, end: int) -> list[int]:
    found, waiting = set(), [end]
    while waiting:
        index = waiting.pop()
        if index not in found and index not in site.graph.matched_there and index in site.nearby_there:
            found.add(index)
            waiting += site.pool.operators[index].parents
    return sorted(found)
