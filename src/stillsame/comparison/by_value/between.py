"""Steps that only the other side takes, between one layer and the next.

The first result that differs is then the next layer's, though that layer is right.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from stillsame.comparison.by_value.graph import Graph, identity
from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Rename, Slip, same_place
from stillsame.comparison.by_value.swap import LEAST_LIKENESS, Swap, unmatched_ancestors
from stillsame.comparison.clues.relate import relation_between
from stillsame.core.run import INPUT, Operator
from stillsame.core.runner import Seen
from stillsame.core.values import within
from stillsame.wording import listing

_MOST_TRIED = 3
_MOST_NAMED = 5
_AT_START, _AT_END = "at the start of this layer", "at the end of this layer"


class ExtraSteps(Swap):
    """Puts in what the other side goes on to make of an agreed result, for all that use that result."""

    def suits(self, rename: Rename) -> bool:
        """Not where this side takes the same step itself."""
        graph = self._region.graph
        key, occurrence = identity(graph.operators[self.index])
        twin = graph.places.get((key._replace(path=rename(key.path)), occurrence))
        last = self._region.pool.operators[self.counterpart.index]
        taken = [sum(map(last.is_like, graph.users(index))) for index in (self.index, twin or self.index)]
        return taken[1] <= taken[0]

    def _nearest(self, seen: Seen) -> Values:
        graph, pool = self._region.graph, self._region.pool
        start, axes = graph.matches(self.index)[0], pool.values(self.counterpart.index).ndim
        steps = [operator.key.name for operator in pool.operators[start : self.counterpart.index + 1]]
        for match in pool.find(seen.value, graph.noise[self.index]):
            if [operator.key.name for operator in pool.operators[match : match + len(steps)]] == steps:
                end = replace(self.counterpart, index=match + len(steps) - 1)
                value = pool.operators[end.index].value
                if value and (value.data.size, value.data.ndim) == (seen.value.size, axes):
                    self.changed.add(seen.call.key.path)
                    return pool.arranged(end, seen.value.shape)
        return seen.value


def placed_between(region: Region, swap: Swap | None) -> tuple[Slip, Swap] | None:
    """If the first lost operator is right on what the other side really gives it.

    `swap` is where the two rejoin, if one swap is enough for that.
    """
    first = next((index for index in region.window if not region.graph.operators[index].view), region.first)
    found = (_on_the_way_to(end, region, first, swap) for end in _counterparts(region, first, swap))
    return next(filter(None, found), None)


def _on_the_way_to(end: int, region: Region, first: int, swap: Swap | None) -> tuple[Slip, Swap] | None:
    graph, pool = region.graph, region.pool
    theirs = unmatched_ancestors(region, end)
    steps = [index for index in theirs if index != end and not pool.operators[index].view]
    for before, is_operand in _handed_over(region):
        alike = pool.counterparts(graph.values(before), (i for i in steps if i > graph.matches(before)[0]))
        for found in sorted(alike, key=lambda c: -c.index)[:_MOST_TRIED]:
            early = ExtraSteps(region, before, found)
            after = region.rerun(early.edits(same_place), first)
            if after is None or (place := after.places.get(identity(graph.operators[first]))) is None:
                continue
            # ReLU of a ReLU6 is that ReLU6, so the operator has to have done something to match.
            if set(matches := after.matches(place)).isdisjoint(theirs) or found.index in matches:
                continue
            # The steps may be on the way to one user of that result, and not to the others.
            chosen = early if _keeps_matches(graph, after, before) else swap if is_operand else None
            if chosen is None:
                continue
            if graph.only_moves(before):
                return _other_picks(region, chosen.slip(), before, early.values), chosen
            extra = [pool.operators[index] for index in unmatched_ancestors(region, found.index)]
            if slip := _extra_steps(region, chosen.slip(), before, extra):
                return slip, chosen
    return None


def _counterparts(region: Region, first: int, swap: Swap | None) -> list[int]:
    """The other side's operator that is most like the first lost one, then that where the two rejoin."""
    graph, rejoin = region.graph, [swap.counterpart.index] if swap else []
    if (swap and swap.index == first) or not graph.informative[first]:
        return rejoin
    near = (c.index for c in region.counterparts(first) if c.likeness >= LEAST_LIKENESS)
    return [*[index for index in near if index not in graph.matched_there][:1], *rejoin]


def _keeps_matches(graph: Graph, after: Graph, changed: int) -> bool:
    """Of what depends on that operator, all that agreed still does."""
    agreed = (index for index in graph.descendants([changed]) if graph.matches(index))
    places = (after.places.get(identity(graph.operators[index])) for index in agreed)
    return all(after.matches(place) for place in places if place is not None)


def _handed_over(region: Region) -> Iterator[tuple[int, bool]]:
    """Where the agreed values were made that the first lost layer works on, and if that is its own operand.

    A cast, a cache or a factor of one hands them on unchanged, and is tried last.
    """
    graph, operands = region.graph, _agreed_operands(region)
    path, sources = graph.operators[region.first].key.path, graph.ancestors([region.first])
    in_layer = (graph.operators[i] for i in region.window if graph.operators[i].key.path == path)
    given = [p for operator in in_layer for p in operator.parents if p in sources and graph.matches(p)]
    makers = sorted({graph.origin(index) for index in given})[-_MOST_TRIED:]
    for index in dict.fromkeys([*makers, *operands]):
        # Where padded positions differ, only the view that has an axis for them agrees.
        if graph.matches(index) and graph.operators[index].key.name != INPUT:
            yield index, graph.producer(index) in operands


def _other_picks(region: Region, slip: Slip, before: int, given: Values) -> Slip:
    """That operator only seemed to agree: the other side has its values, but before it picks from them."""
    relation = relation_between(region.graph.values(before), given)
    words = relation.words.format(a="{ours}", b="{theirs}") if relation else "holds other values"
    return replace(
        slip,
        message=f"this step only moves values, and its result in {{theirs}} {words}",
        fix="Give both sides the same slices (start, end and step), and join them in the same order.",
        where=region.graph.operators[before].key.path,
        evidence={},
        operators=None,
    )


def placed_by_names(region: Region, slip: Slip, theirs: list[Operator]) -> Slip:
    """With no experiment: the other side goes on inside the layer that this side has already left."""
    here = region.graph.operators[region.first].key.path
    for before in _agreed_operands(region):
        path = region.graph.operators[before].key.path
        if path and path != here and theirs and all(operator.key.path == path for operator in theirs):
            return _extra_steps(region, slip, before, theirs) or slip
    return slip


def _agreed_operands(region: Region) -> list[int]:
    graph = region.graph
    made = (
        graph.producer(parent) for parent in graph.operators[region.first].parents if graph.matches(parent)
    )
    return [index for index in dict.fromkeys(made) if graph.operators[index].key.name != INPUT]


def _extra_steps(region: Region, slip: Slip, before: int, extra: list[Operator]) -> Slip | None:
    last, following = (region.graph.operators[index].key.path for index in (before, region.first))
    if last == following or not extra:
        return None
    steps = [operator for operator in extra if not operator.view] or extra
    where, place = last, f"between {last or 'the top level'} and {following or 'the top level'}"
    if region.other_is_exported and any(operator.key.path for operator in region.pool.operators):
        where = _module_named(steps[0].key.path, (last, following), default=last)
        place = {last: _AT_END, following: _AT_START}.get(where, place)
    elif edge := _edge_of_their_layer(region, before, steps):
        where, place = last if edge == _AT_END else following, edge
    names = list(dict.fromkeys(operator.key.name for operator in steps))
    return replace(
        slip,
        message=f"{{theirs}} also runs {listing(names, limit=_MOST_NAMED)} {place}, and {{ours}} does not",
        fix=f"Take {listing(names, limit=_MOST_NAMED)} out of {{theirs}}, or add the same to {{ours}}.",
        where=where,
        evidence={"other_operators": names, "between": [last, following]},
        operators=([], extra),
    )


def _edge_of_their_layer(region: Region, before: int, steps: list[Operator]) -> str | None:
    """In a port with names of its own: the steps start in a layer that has no others inside."""
    operators, path = region.pool.operators, steps[0].key.path
    if not path or any(within(inner, path) for inner in {op.key.path for op in operators} - {path}):
        return None
    if [operators[match].key.path for match in region.graph.matches(before)[:1]] == [path]:
        return _AT_END
    inside = [operator for operator in operators if operator.key.path == path and not operator.view]
    goes_on = inside and inside[-1].key not in {step.key for step in steps}
    return _AT_START if goes_on else None


def _module_named(name: str, layers: Iterable[str], default: str) -> str:
    """Of these layers and their containers, the one that an export's name stands for, or lies in."""
    paths = [path.split(".") for path in layers]
    modules = [parts[:depth] for parts in paths for depth in range(len(parts), 0, -1)]
    parts = name.split(".") if name else []
    for named in (parts[:depth] for depth in range(len(parts), 0, -1)):
        alike = [module for module in modules if _is_same_module(module, named)]
        if alike:
            return ".".join(named if named in alike else alike[0])
    return default if name else ""


def _is_same_module(module: list[str], named: list[str]) -> bool:
    """A wrapper adds to the start of a name, and a converter may leave out containers."""
    remaining = iter(module)
    return named[-len(module) :] == module or (
        named[-1] == module[-1] and all(part in remaining for part in named)
    )
