"""`batch`: in eval mode, a row gives alone what it gives among its batch mates."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.checks.context import CheckContext
from stillsame.checks.varying import input_arrays, other_values
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.cut_side import Cut, cut_sides
from stillsame.comparison.pipeline import compare_steady_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import state_of
from stillsame.core.gap import measure
from stillsame.core.values import Array, Tree, unit_roundoff
from stillsame.errors import is_coding_error

_NO_AXIS = "no batch axis was found: no single row of the inputs runs and gives a row of the outputs"


def run(context: CheckContext) -> Result:
    return Result.worst(_on_one_batch(side, context) for side in context.steady_in_eval_mode())


def _on_one_batch(side: Side, context: CheckContext) -> Result:
    arrays, given = input_arrays(side), context.options.batch_axis
    if not arrays:
        return Result.does_not_apply(_NO_AXIS)
    main = max(arrays.values(), key=lambda array: array.data.ndim).data
    axes = [given] if given is not None else _likely_axes(side)
    found: Result | None = None
    for axis in (axis for axis in axes if axis < main.ndim):
        if main.shape[axis] == 1 and axis == axes[0]:
            return _beside_a_made_row(side, axis, context.tolerance)
        result = _along(side, axis, main.shape[axis], context.tolerance)
        if result is None:
            continue
        # Rows that mix by their order are steps in time. Rows that mix in any order are batch mates.
        if not result.findings and (found is None or _order_matters(side, axes[0], main.shape[axes[0]])):
            return result
        found = found or result
    if found and given is None and _takes_a_batch_of_these(side, axes[0]):
        return Result.does_not_apply("the inputs are one example, with no batch axis")
    if found is None and given is not None:
        return Result("skipped", f"no single row along axis {given} runs and gives a row of the outputs")
    return found or Result.does_not_apply(_NO_AXIS)


def _likely_axes(side: Side) -> list[int]:
    """torch's sequence layers say which axis they take for the batch."""
    attributes = state_of(side.runner).attributes.values()
    leaves = [
        leaf
        for attribute in attributes
        if attribute.name == "batch_first"
        for leaf in attribute.read(None).values()
    ]
    declared = {isinstance(leaf, Array) and bool(leaf.data) for leaf in leaves}
    return [1, 0] if declared == {False} else [0] if declared == {True} else [0, 1]


def _beside_a_made_row(side: Side, axis: int, tolerance: float | None) -> Result:
    arrays = input_arrays(side)
    other = next((values for _, values in other_values(arrays)), {})
    pair: Tree = {}
    for path, array in arrays.items():
        if array.data.shape[axis : axis + 1] == (1,) and isinstance(mate := other.get(path, array), Array):
            pair[path] = Array(np.concatenate([array.data, mate.data], axis), array.dtype)
    when = f"with a generated second row on axis {axis}"
    labels = SideLabels("batch", "other-batch", "the batch", "the row alone", when)
    result = _held_against(side.given(pair), side, partial(_rows_of, 2, [0]), labels, tolerance)
    if result is None:
        return Result("skipped", "the batch has one row, and the model takes no second one")
    return replace(result, reason=result.reason or when)


def _with_rows(side: Side, axis: int, size: int, rows: list[int], shared: str | None = None) -> Side:
    values: Tree = {}
    for path, array in input_arrays(side).items():
        fitting = [k for k in (axis, 0, 1) if k < array.data.ndim and array.data.shape[k] == size]
        if fitting and path != shared:
            values[path] = Array(array.data.take(rows, fitting[0]), array.dtype)
    return side.given(values)


def _along(side: Side, axis: int, size: int, tolerance: float | None) -> Result | None:
    """None if this cannot be the batch axis."""
    shapes = [leaf.data.shape for leaf in side.native.outputs.values() if isinstance(leaf, Array)]
    if size < 2 or not any(length and length % size == 0 for shape in shapes for length in shape):
        return None
    result = _rows_alone(side, axis, size, tolerance, None)
    # An input that all rows share, such as a table of prototypes, may have the batch's size by chance.
    sized = [path for path, array in input_arrays(side).items() if size in array.data.shape[:2]]
    for shared in sized if len(sized) > 1 and (result is None or result.findings) else ():
        if (again := _rows_alone(side, axis, size, tolerance, shared)) and not again.findings:
            return replace(again, notes=[f"batch: {shared} was taken for an input that all rows share."])
    return result


def _rows_alone(
    side: Side, axis: int, size: int, tolerance: float | None, shared: str | None
) -> Result | None:
    labels = SideLabels(
        "batch", "other-batch", "the batch", "the row alone", f"when a row of axis {axis} is run alone"
    )
    notes: list[str] = []
    crashed: list[Result] = []
    # Two rows, since one of them may be the one that sets a shared scale; pairs, where one row is refused.
    for choices in ([[size - 1], [0]], [[size - 2, size - 1], [0, 1]] if size > 2 else []):
        results = []
        for rows in choices:
            part = _with_rows(side, axis, size, rows, shared)
            result = _held_against(side, part, partial(_rows_of, size, rows), labels, tolerance)
            if result is None:
                break
            if result.findings:
                return result
            results.append(result)
        if results:
            worst = Result.worst([*results, *crashed])
            return replace(
                worst,
                reason=f"along axis {axis}" + (f": {worst.reason}" if worst.reason else ""),
                notes=notes,
            )
        if choices and len(choices[0]) == 1:
            how = f"raises {f.error}" if (f := part.native.failure) else "gives outputs of a different rank"
            notes = [f"batch: pairs of rows were used, since on one row alone the model {how}."]
            if f and is_coding_error(f.error):
                crashed = [Result("inconclusive", f"on one row alone the model {how}")]
    return None


def _held_against(
    whole: Side, part: Side, cut: Cut, labels: SideLabels, tolerance: float | None
) -> Result | None:
    """On the outputs that have rows; a loss or a statistic is meant to depend on all of them."""
    outputs = [
        path
        for path, leaf in whole.native.outputs.items()
        if isinstance(leaf, Array)
        and isinstance(other := part.native.outputs.get(path), Array)
        and leaf.data.shape != other.data.shape
        and cut(leaf.data, other.data) is not None
    ]
    if not outputs:
        return None
    result = compare_steady_sides(*cut_sides(whole, part, cut, outputs), labels, tolerance)
    result.notes = []  # of masked positions and ties in one row, which say nothing of the model
    return result


def _rows_of(size: int, rows: list[int], whole: NDArray[Any], part: NDArray[Any]) -> NDArray[Any] | None:
    axes = [k for k in range(whole.ndim) if whole.ndim == part.ndim and whole.shape[k] != part.shape[k]]
    if len(axes) != 1 or whole.shape[axes[0]] * len(rows) != part.shape[axes[0]] * size:
        return None
    # The batch may be merged with another axis, such as heads or time, in either order.
    places = np.arange(whole.shape[axes[0]])
    if len(places) % size:
        return None
    orders = (places.reshape(size, -1)[rows], places.reshape(-1, size)[:, rows])
    cuts = [whole.take(order.ravel(), axes[0]) for order in orders[: 1 + (len(places) > size)]]
    return (
        min(cuts, key=lambda cut: measure(Array(cut, ""), Array(part, "")).distance) if cuts[1:] else cuts[0]
    )


def _order_matters(side: Side, axis: int, size: int) -> bool:
    """Reversing the axis does more than move the output values around."""
    other = _with_rows(side, axis, size, list(reversed(range(size)))).native.outputs
    for path, leaf in side.native.outputs.items():
        if isinstance(leaf, Array) and isinstance(again := other.get(path), Array):
            gap = measure(Array(np.sort(leaf.data, axis=None), ""), Array(np.sort(again.data, axis=None), ""))
            if gap.relative > (math.sqrt(unit_roundoff(leaf.dtype)) if leaf.inexact else 0):
                return True
    return False


def _takes_a_batch_of_these(side: Side, axis: int) -> bool:
    """Stacked along a new axis, two such inputs run, and do not affect each other."""
    arrays = input_arrays(side)
    weaker = {
        path: Array(a.data / 2 if a.inexact else np.full_like(a.data, a.data.flat[0]), a.dtype)
        for path, a in arrays.items()
        if a.data.size
    }
    alone = side.given(dict(weaker))
    stacked: Tree = {p: Array(np.stack([a.data, arrays[p].data], axis), a.dtype) for p, a in weaker.items()}
    both = side.given(stacked)
    result = _held_against(both, alone, _first_of_new_axis, SideLabels("batch", "other-batch", "", ""), None)
    return result is not None and result.agrees


def _first_of_new_axis(whole: NDArray[Any], part: NDArray[Any]) -> NDArray[Any] | None:
    firsts = [whole.take(0, k) for k in range(whole.ndim) if whole.shape[k] == 2]
    fitting = [first for first in firsts if first.shape == part.shape]
    return min(fitting, key=lambda cut: measure(Array(cut, ""), Array(part, "")).distance, default=None)
