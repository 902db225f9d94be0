"""Gives both models the same tensors: what that removes came from the inputs, not from the models."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from stillsame.comparison.inputs.slips import layouts, slips_between
from stillsame.comparison.result import Result
from stillsame.comparison.settings import largest_gap
from stillsame.comparison.side import Side
from stillsame.core.capabilities import BindsInputs
from stillsame.core.capabilities.pipelines import Preprocesses
from stillsame.core.gap import measure
from stillsame.core.values import Array, Tree, same_leaf, unit_roundoff
from stillsame.report import Finding

_FIGURES = ("output", "gap", "predictions", "cosine")
_MOST_LAYOUTS = 3
# A model that scales its own inputs is right to get other ones, and does far worse on equal ones.
_NO_WORSE = 1.1


class _Given(NamedTuple):
    """What a side's network gets, and the side with other values in their place."""

    arrays: dict[str, Array]
    replaced: Callable[[Tree], Side]


def with_inputs_told_apart(a: Side, b: Side, compare: Callable[[Side, Side], Result]) -> Result:
    result = compare(a, b)
    if result.agrees or a.native.failure or any(finding.check == "repeat" for finding in result.findings):
        return result
    ours, theirs = _given(a, b), _given(b, a)
    if ours is None or theirs is None or not (pairs := _unequal(ours.arrays, theirs.arrays)):
        return result
    slips = {name: slips_between(x, theirs.arrays[name]) for name, x in pairs.items()}
    first, before = ours.replaced(dict(ours.arrays)), _gap(a, b)
    tried = [(values, theirs.replaced(values)) for values in _as_b_takes_them(pairs, theirs.arrays)]
    values, second = min(tried, key=lambda entry: _gap(first, entry[1]))
    if all(same_leaf(x, theirs.arrays[name]) for name, x in values.items()):
        return result  # b has a layout of its own, and was given that
    name, found = next(iter(slips.items()))
    message = (
        f"the inputs ({name}) differ before any layer has run: {'; '.join(slip.words for slip in found)}"
    )
    if not _gap(first, second) < _NO_WORSE * before:
        note = f"T{message[1:]}. That was taken as intended, since b does no better on the inputs of a."
        return replace(result, notes=[*result.notes, note])
    rest = compare(first, second)
    closed = rest.agrees or (rest.status == "differs" and all(finding.confirmed for finding in rest.findings))
    outcome = (
        "the outputs agree" if rest.agrees else "only what follows is left" if rest.findings else rest.reason
    )
    figures = result.findings[0].evidence if result.findings else {}
    finding = Finding(
        check="outputs",
        kind=found[0].kind,
        where="",
        message=message,
        confirmed=closed,
        evidence={
            **{key: figures[key] for key in _FIGURES if key in figures},
            "when": "in the inputs",
            "proof": f"with the inputs of a given to both, {outcome}",
        },
        fix=" ".join(slip.fix for slip in found),
    )
    # One for each slip, so that to accept one does not accept the others.
    more = [
        replace(finding, kind=slip.kind, message=f"in the inputs ({name}), {slip.words}", fix=slip.fix)
        for slip in found[1:]
    ]
    return Result.worst([Result("differs", findings=[finding, *more]), rest])


def _given(side: Side, other: Side) -> _Given | None:
    runner = side.runner
    if isinstance(runner, Preprocesses) and (tree := runner.network_inputs(side.inputs)):
        return _Given(_arrays(tree), lambda values: Side(runner.feeding(values), side.inputs))
    if side.inputs is other.inputs or not isinstance(runner, BindsInputs):
        return None
    return _Given(_arrays(side.native.root.inputs), side.given)


def _arrays(tree: Tree) -> dict[str, Array]:
    return {path: x for path, x in tree.items() if isinstance(x, Array) and x.data.ndim and x.data.size}


def _unequal(a: dict[str, Array], b: dict[str, Array]) -> dict[str, Array]:
    """Those of `a` that differ by more than a cast, under the names that `b` has for them."""
    pairs = {name: a[name] for name in b if name in a}
    pairs.update(zip([n for n in b if n not in a], [x for n, x in a.items() if n not in b], strict=False))

    def cast(x: Array, y: Array) -> float:
        return 4 * max((unit_roundoff(side.dtype) for side in (x, y) if side.inexact), default=0.0)

    return {name: x for name, x in pairs.items() if measure(x, b[name]).relative > cast(x, b[name])}


def _as_b_takes_them(pairs: dict[str, Array], b: dict[str, Array]) -> Iterator[Tree]:
    """As they are, and then with the first in each layout that has the shape of b's."""

    def typed(name: str, x: Array) -> Array:
        own = b[name] if b[name].inexact == x.inexact else x
        return Array(np.ascontiguousarray(x.data, own.data.dtype), own.dtype)

    plain: Tree = {name: typed(name, x) for name, x in pairs.items()}
    yield plain
    name, x = next(iter(pairs.items()))
    moved = (x.data.transpose(order) for order in islice(layouts(x.data, b[name].data), 1, None))
    for data in islice((data for data in moved if data.shape == b[name].data.shape), _MOST_LAYOUTS):
        yield {**plain, name: typed(name, Array(data, x.dtype))}


def _gap(a: Side, b: Side) -> float:
    gap = largest_gap(a, b)
    return math.inf if gap is None else gap
