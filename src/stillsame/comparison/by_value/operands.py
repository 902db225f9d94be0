"""A step is right, and is given another of the agreed values: a residual from the wrong place, say."""

from __future__ import annotations

from dataclasses import replace

from stillsame.comparison.by_value.graph import Graph
from stillsame.comparison.by_value.pool import is_informative
from stillsame.comparison.by_value.site import Region, Slip
from stillsame.comparison.by_value.swap import Swap
from stillsame.core.run import INPUT


def with_other_operand(region: Region, swap: Swap) -> Slip:
    """The swap's own slip, unless both sides take one step there and exactly one operand differs."""
    graph, there, slip = region.graph, region.pool.operators, swap.slip()
    end = swap.counterpart.index
    while there[end].view and there[end].parents:
        end = there[end].parents[0]
    step = graph.operators[swap.index]
    ours = [parent for parent in step.parents if graph.informative[parent]]
    theirs = [parent for parent in there[end].parents if is_informative(there[parent].value)]
    if not (step.is_like(there[end]) and all(map(graph.matches, ours)) and len(ours) == len(theirs)):
        return slip
    only_ours = [index for index in ours if set(graph.matches(index)).isdisjoint(theirs)]
    only_theirs = set(theirs).difference(*map(graph.matches, ours))
    used = next((i for i in range(swap.index) if not only_theirs.isdisjoint(graph.matches(i))), None)
    if len(only_ours) != 1 or used is None:
        return slip
    name, right, wrong = step.key.name, _in_words(graph, only_ours[0]), _in_words(graph, used)
    if right == wrong:
        return slip
    place = f", at {line.place}" if (line := there[end].line) else ""
    return replace(
        slip,
        message=f"the {name} here is given {right} in {{ours}}, and {wrong} in {{theirs}}",
        fix=f"Give it {right} in {{theirs}} too{place}.",
        where=step.key.path,
        evidence={},
        operators=None,
    )


def _in_words(graph: Graph, index: int) -> str:
    """By the layer that makes these values, or else by the first that takes them."""
    index = graph.origin(index)
    leaves = {call.key.path for call in graph.run.root.walk() if call.key.path and not call.children}
    maker = graph.operators[index].key
    if maker.name == INPUT:
        return "the model's input"
    if maker.path in leaves:
        return f"the result of {maker.path}"
    if user := next((op.key.path for op in graph.users(index) if op.key.path in leaves), None):
        return f"the input of {user}"
    return f"the result of {maker.name} in {maker.path or 'the top level'}"
