"""The other side's layer gives the same features in another order, and what follows does not expect that."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from stillsame.comparison.by_value.graph import Graph
from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Slip
from stillsame.core.fits import matching_order
from stillsame.core.run import Operand


def slips(region: Region) -> Iterator[Slip]:
    for index in map(partial(_where_order_is_set, region.graph), region.last_agreed):
        ours = region.graph.values(index)
        for there in region.graph.matches(index)[:1] if ours.ndim > 1 else ():
            axis = 1 if "conv" in region.graph.operators[index].key.name else ours.ndim - 1
            for order in _orders(_totals(ours, axis), region.pool.values(there)):
                yield Slip(
                    "permuted-weights",
                    "{theirs} gives the same features in a different order, "
                    "which its next step does not expect",
                    "Keep the order of this layer's output features, or reorder the next layer too.",
                    index,
                    region.new_result(
                        index, partial(lambda order, axis, seen: seen.value.take(order, axis), order, axis)
                    ),
                )


def _where_order_is_set(graph: Graph, index: int) -> int:
    """A step with no weights, such as an activation, only passes the order on."""
    while True:
        operator = graph.operators[index]
        operands = [value for value in operator.arguments.values() if isinstance(value, Operand)]
        if len(operands) != 1 or operands[0].place is None:
            return index
        earlier = graph.producer(operands[0].place)
        if not graph.matches(earlier) or graph.values(earlier).size != graph.values(index).size:
            return index
        index = earlier


def _totals(values: Values, axis: int) -> Values:
    return np.asarray(
        np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1).sum(axis=1, dtype=np.float64)
    )


def _orders(totals: Values, theirs: Values) -> Iterator[Values]:
    """Each feature is known by its sum."""
    for axis in (axis for axis in range(theirs.ndim) if theirs.shape[axis] == len(totals)):
        order = matching_order(totals, _totals(theirs, axis))
        if (order != np.arange(len(order))).any():
            yield order
