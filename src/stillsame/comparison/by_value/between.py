"""Steps that only the other side takes, between one layer and the next.

The first result that differs is then the next layer's, though that layer is right.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from stillsame.comparison.by_value.graph import identity
from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Slip, same_place
from stillsame.comparison.by_value.swap import unmatched_ancestors
from stillsame.comparison.clues.relate import relation_between
from stillsame.core.run import INPUT, Operator
from stillsame.wording import listing

_MOST_TRIED = 3
_MOST_NAMED = 5


def placed_between(region: Region, slip: Slip, end: int) -> Slip:
    """If the first lost operator is right on what the other side really gives it. Otherwise the same slip.

    `end` is the other side's operator where the two rejoin.
    """
    graph, pool = region.graph, region.pool
    theirs = unmatched_ancestors(region, end)
    for before in _agreed_operands(region):
        values = graph.values(before)
        steps = [index for index in theirs if index != end and not pool.operators[index].view]
        for found in sorted(pool.counterparts(values, steps), key=lambda c: -c.index)[:_MOST_TRIED]:
            given = pool.arranged(found, values.shape)
            edits = region.new_result(before, lambda seen: given)(same_place)  # noqa: B023
            after = region.rerun(edits, region.first)
            if after is None or (first := after.places.get(identity(graph.operators[region.first]))) is None:
                continue
            # ReLU of a ReLU6 is that ReLU6, so the operator has to have done something to match.
            matches = set(after.matches(first))
            if matches.intersection(theirs) and found.index not in matches:
                extra = [pool.operators[index] for index in unmatched_ancestors(region, found.index)]
                if graph.only_moves(before):
                    return _other_picks(region, slip, before, given)
                return _extra_steps(region, slip, before, extra)
    return slip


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
            return _extra_steps(region, slip, before, theirs)
    return slip


def _agreed_operands(region: Region) -> list[int]:
    graph = region.graph
    made = (
        graph.producer(parent) for parent in graph.operators[region.first].parents if graph.matches(parent)
    )
    return [index for index in dict.fromkeys(made) if graph.operators[index].key.name != INPUT]


def _extra_steps(region: Region, slip: Slip, before: int, extra: list[Operator]) -> Slip:
    last, following = (region.graph.operators[index].key.path for index in (before, region.first))
    if last == following:
        return slip
    steps = [operator for operator in extra if not operator.view] or extra
    where, place = last, f"between {last or 'the top level'} and {following or 'the top level'}"
    if region.other_is_exported and any(operator.key.path for operator in region.pool.operators):
        where = _module_named(steps[0].key.path, (last, following), default=last)
        place = {last: "at the end of this layer", following: "at the start of this layer"}.get(where, place)
    names = list(dict.fromkeys(operator.key.name for operator in steps))
    return replace(
        slip,
        message=f"{{theirs}} also runs {listing(names, limit=_MOST_NAMED)} {place}, and {{ours}} does not",
        fix=f"Take {listing(names, limit=_MOST_NAMED)} out of {{theirs}}, or add the same to {{ours}}.",
        where=where,
        evidence={"other_operators": names, "between": [last, following]},
        operators=([], extra),
    )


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
