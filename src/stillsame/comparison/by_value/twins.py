"""The same layer in the other blocks of a model, where one slip is usually repeated."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

from stillsame.comparison.by_value.graph import Graph
from stillsame.comparison.by_value.site import Rename
from stillsame.core.values import within


def pattern(path: str) -> str:
    return re.sub(r"\d+", "#", path)


def later_twins(graph: Graph, index: int) -> Iterator[Rename]:
    """For each later module like that operator's, in execution order."""
    key = graph.operators[index].key
    types = {call.key.path: call.layer_type for call in graph.run.root.walk()}
    seen = {key.path}
    for operator in graph.operators[index:]:
        path = operator.key.path
        if path not in seen and operator.key[1:] == key[1:] and pattern(path) == pattern(key.path):
            seen.add(path)
            if types.get(path) == types.get(key.path):
                yield partial(_renamed, *_differing_prefixes(key.path, path))


def _differing_prefixes(one: str, other: str) -> tuple[str, str]:
    ours, theirs = one.split("."), other.split(".")
    while ours[-1] == theirs[-1]:
        ours.pop()
        theirs.pop()
    return ".".join(ours), ".".join(theirs)


def _renamed(old: str, new: str, path: str) -> str:
    return new + path[len(old) :] if within(path, old) else path


def common_parent(paths: list[str]) -> str:
    parent = paths[0]
    while not all(within(path, parent) for path in paths):
        parent = parent.rpartition(".")[0]
    return parent
