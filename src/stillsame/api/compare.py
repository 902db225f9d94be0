"""`stillsame.compare`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from stillsame.api import arguments, sharded
from stillsame.api.guards import reporting, unless_out_of_resources
from stillsame.backends.registry import runner_for
from stillsame.checks.context import attempted
from stillsame.checks.exports.narrowing import narrow_compiled
from stillsame.checks.gradients import same_gradients
from stillsame.checks.repeat import drift
from stillsame.checks.timing import timed
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.pipeline import compare_sides
from stillsame.comparison.result import Result, report_of
from stillsame.comparison.side import Side
from stillsame.core.capabilities import (
    AcrossFrameworks,
    Renamable,
    environment_of,
    fitted_to,
    is_training,
    needs,
)
from stillsame.core.progress import announce
from stillsame.errors import UsageError
from stillsame.report import AcceptRules, Report

_LABELS = SideLabels("outputs", "two-models", "a", "b")
_BACKWARD = SideLabels("gradients", "two-models", "a", "b", "going backward", backward=True)


@reporting("outputs")
def compare(
    a: object,
    b: object,
    inputs: object,
    *,
    batches: Iterable[object] | None = None,
    inputs_b: object = None,
    names: Mapping[str, str] | None = None,
    reset: Callable[[Any], object] | None = None,
    gradients: bool = False,
    accept: str | Iterable[str] | None = None,
    tolerance: float | None = None,
    timing: bool = False,
    timing_budget: float | None = None,
) -> Report:
    """Are these two the same model? If not: where they part, why, and how to mend it.

    Args:
        a, b: modules, other callables, or paths of exported files. Places are named as in `a`, or as
            in `b` if only that has modules.
        inputs: a tuple of positional arguments, a mapping of keyword arguments, or the one argument.
        batches: more inputs to judge.
        inputs_b: the same inputs as `b` takes them, where the sides take different layouts.
        names: module paths of `a` with those of `b`. Layers are aligned by their values without it.
        reset: called with each model before each run, for models that carry state on purpose.
        gradients: also compare the gradients of parameters and float inputs.
        accept: findings that are intended, as "kind" or "kind:where-glob".
        tolerance: the relative gap to allow after a change made on purpose. Rounding needs none.
        timing: also time the two on `inputs`, and name the layer that slowed most.
        timing_budget: how much longer `b` may take, such as 0.1 for 10%. It implies `timing`.
    """
    rules = AcceptRules(accept)
    arguments.require_functions(reset=reset)
    arguments.require_tolerance(tolerance)
    arguments.require_budget(timing_budget)
    first, second = runner_for(a, "a", reset), runner_for(b, "b", reset)
    first, second = fitted_to(first, second), fitted_to(second, first)
    if names is not None:
        second = needs(second, Renamable).renamed(arguments.reversed_names(names, first, second))
    given = arguments.all_batches(inputs, batches)
    if inputs_b is not None and batches is not None:
        raise UsageError("inputs_b goes with inputs alone. Leave out batches, and compare once for each.")
    alone = {"inputs_b": inputs_b, "timing": timing, "timing_budget": timing_budget}
    across = sharded.compare(first, second, given, gradients=gradients, tolerance=tolerance, options=alone)
    if across is not None:
        return rules.apply(across)
    repeats, outputs, backward, cost = [], [], [], {}
    for number, batch in enumerate(given):
        announce("running both models", number, len(given))
        sides = {
            "a": Side(first, batch),
            "b": Side(second, batch if inputs_b is None else arguments.one_batch(inputs_b)),
        }
        outputs.append(unless_out_of_resources(_outputs, sides, tolerance, inputs_b is None))
        repeats += [unless_out_of_resources(_drift, side, name) for name, side in sides.items()]
        if gradients:
            backward.append(
                unless_out_of_resources(_gradients, sides["a"], sides["b"], outputs[-1], tolerance)
            )
        if number == 0 and (timing or timing_budget is not None):
            cost["cost"] = unless_out_of_resources(attempted, timed, sides["a"], sides["b"], timing_budget)
    results = {
        "outputs": Result.worst(outputs),
        **({"gradients": Result.worst(backward)} if backward else {}),
        **cost,
    }
    for name, runner in (("a", first), ("b", second)):
        if isinstance(runner, AcrossFrameworks) and (note := runner.conversion_note(name)):
            results["outputs"].notes.append(note)
    if unsteady := [f for f in results["outputs"].findings if f.check == "repeat"]:
        results["outputs"].findings = [f for f in results["outputs"].findings if f not in unsteady]
        results = {"repeat": Result("differs", findings=unsteady), **results}
    elif (drifting := Result.worst(repeats)).findings:
        results = {"repeat": drifting, **results}
    elif drifting.status == "inconclusive" != results["outputs"].status:  # memory ran out
        results["repeat"] = drifting
    environments = {"a": environment_of(first), "b": environment_of(second)}
    return rules.apply(replace(report_of(results), environments=environments))


def _outputs(sides: dict[str, Side], tolerance: float | None, same_inputs: bool) -> Result:
    one_runs = any(side.native.failure is None for side in sides.values())
    for name, side in sides.items():
        arguments.require_fitting_inputs(side, name, known_to_fit=one_runs and same_inputs)
    a, b = sides.values()
    return narrow_compiled(a, b, compare_sides(a, b, _LABELS, tolerance))


def _gradients(a: Side, b: Side, outputs: Result, tolerance: float | None) -> Result:
    if outputs.findings:
        return Result("inconclusive", "the outputs differ already")
    return attempted(same_gradients, a, b, _BACKWARD, tolerance)


def _drift(side: Side, name: str) -> Result:
    """Equal first calls say little of a model whose next call differs. Training is meant to move it."""
    if is_training(side.runner) or side.native.failure:
        return Result("skipped")
    result = attempted(drift, side, name)
    return result if result.findings else Result("skipped")
