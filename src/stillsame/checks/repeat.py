"""`repeat`: in eval mode, one input gives one result, call after call."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from stillsame.checks import varying
from stillsame.checks.context import CheckContext, attempted
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.pipeline import compare_steady_sides, self_disagreement
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import after_calls, is_training, with_seed
from stillsame.errors import StepFailed, is_coding_error


def run(context: CheckContext) -> Result:
    return Result.worst(_repeat(side) for side in context.in_eval_mode)


def _repeat(side: Side) -> Result:
    labels = SideLabels("repeat", "other-seed", "the first call", "the second call", "between two calls")
    reseeded = Side(with_seed(side.runner, 1), side.inputs)
    if same_seed := self_disagreement(side, reseeded, ("the model",)):
        return replace(same_seed, status="differs", reason=None)
    results = [compare_steady_sides(side, reseeded, labels), drift(side, "the model")]
    if side.native.changed_state and not any(result.findings for result in results):
        results += _after_other_inputs(side)
    return Result.worst(results)


def _after_other_inputs(side: Side) -> Iterator[Result]:
    """A cache that is keyed by too little is right for the inputs that filled it, and for no others."""
    arrays = varying.input_arrays(side)
    main = max(arrays.values(), key=lambda array: array.data.ndim, default=None)
    others = list(itertools.islice(varying.other_values(arrays), 1))
    same_size = [words for words, _ in others]
    for axis, size in enumerate(main.data.shape[:2] if main else ()):
        axes = {path: (axis,) for path, array in arrays.items() if array.data.ndim > axis}
        others += [(f"size {size + 1} on axis {axis}", varying.resized(arrays, axes, size, size + 1))]
    for words, values in others:
        try:
            used = after_calls(side.runner, side.given(values).inputs, 1)
        except StepFailed:  # the model does not take these
            continue
        labels = SideLabels(
            "repeat", "later-call", "a first call", "a later call", f"after a call with {words}"
        )
        later = Side(used, side.inputs)
        # A model that fixes its sizes on its first call says so by raising.
        if (
            (failure := later.native.failure)
            and words not in same_size
            and not is_coding_error(failure.error)
        ):
            note = f"After a first call with {words}, the model raises on these inputs: {failure.error}."
            yield Result("identical", notes=[note])
            continue
        yield (result := compare_steady_sides(side, later, labels))
        if result.findings:
            return


def drift(side: Side, name: str) -> Result:
    """What a call leaves behind in the model does not change later results."""
    if not side.native.changed_state:
        return Result("identical")
    results = []
    for calls in (1, 2):  # state that flips back and forth shows after one call, a warm-up after two
        labels = SideLabels(
            "repeat", "later-call", "the first call", "a later call", f"between calls of {name}"
        )
        later = Side(after_calls(side.runner, side.inputs, calls), side.inputs)
        results.append(compare_steady_sides(side, later, labels))
        if results[-1].findings:
            return results[-1]
    return Result.worst(results)


def drift_in_comparison(side: Side, name: str) -> Result:
    """Equal first calls say little of a model whose next call differs. Skipped if there is nothing to say."""
    if is_training(side.runner) or side.native.failure:  # training is meant to move it
        return Result("skipped")
    result = attempted(drift, side, name)
    if result.status == "inconclusive" and not result.findings:
        return replace(result, reason=f"a call changes the state of {name}, and {result.reason}")
    return result if result.findings else Result("skipped")
