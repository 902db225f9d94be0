"""Between two layers, one side transposes or flattens in another order. Both layers are right."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Slip
from stillsame.comparison.by_value.twins import common_parent
from stillsame.comparison.clues.relate import relation_between
from stillsame.comparison.clues.relation import Relation
from stillsame.core.run import INPUT
from stillsame.core.runner import Seen

_MOST_TRIED = 2


def slips(region: Region) -> Iterator[Slip]:
    return itertools.islice(_slips(region), _MOST_TRIED)


def _slips(region: Region) -> Iterator[Slip]:
    graph = region.graph
    first = graph.operators[region.first]
    for given in (parent for parent in first.parents if graph.matches(parent)):
        for relation, move in _other_orders(region, given):
            maker = graph.operators[graph.producer(given)].key
            last, following = maker.path, first.key.path
            if last == following and maker.name != INPUT:
                continue
            start = "the input" if maker.name == INPUT else last or "the top level"
            words, advice = (
                text.replace("{a}", "{ours}").replace("{b}", "{theirs}")
                for text in (relation.words, relation.advice)
            )
            place, where = (
                f"between {start} and {following or 'the top level'}",
                common_parent([last, following]),
            )
            if graph.only_moves(graph.producer(given)):  # to order them is that layer's job
                place, where = "here", last
            yield Slip(
                "computation",
                f"the values are reordered {place}: the tensor in {{theirs}} {words}",
                advice,
                region.first,
                region.new_result(given, move),
                where=where,
                evidence={"between": [last, following], "relation": {"how": relation.how, **relation.facts}},
                measured=True,
            )


def _other_orders(region: Region, given: int) -> Iterator[tuple[Relation, Callable[[Seen], Values]]]:
    """How the other side holds these values when it next computes from them, if in a shape like ours."""
    graph, pool = region.graph, region.pool
    ours, matches = graph.values(given), set(graph.matches(given))
    going_on = (pool.operators[i] for i in region.nearby_there if i not in graph.matched_there)
    for index in dict.fromkeys(p for op in going_on if not op.view for p in op.parents if p in matches):
        theirs = pool.values(index)
        if theirs.size == ours.size and theirs.shape[-1:] == ours.shape[-1:]:
            # One side may have merged its leading axes for a matrix product, which hides what moved.
            shape = max(ours.shape, theirs.shape, _before_merging(region, given), key=len)
            found = relation_between(ours.reshape(shape), theirs.reshape(shape))
            if found and found.reorder:
                yield found, partial(_moved, found.reorder, shape)


def _moved(reorder: Callable[[Values], Values], shape: tuple[int, ...], seen: Seen) -> Values:
    """Another block may have other sizes."""
    fits = seen.value.size == math.prod(shape)
    return reorder(seen.value.reshape(shape)).reshape(seen.value.shape) if fits else seen.value


def _before_merging(region: Region, index: int) -> tuple[int, ...]:
    operator, values = region.graph.operators[index], region.graph.values(index)
    earlier = (
        region.graph.operators[operator.parents[0]].value if operator.view and operator.parents else None
    )
    fits = earlier and earlier.data.size == values.size and earlier.data.shape[-1:] == values.shape[-1:]
    return earlier.data.shape if earlier and fits else values.shape
