"""Compares two models that are in memory or in exported files, on given inputs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from stillsame.api import arguments, sharded
from stillsame.api.guards import reporting, unless_out_of_resources
from stillsame.backends.registry import running
from stillsame.checks.context import attempted
from stillsame.checks.exports.narrowing import narrow_compiled
from stillsame.checks.gradients import same_gradients
from stillsame.checks.repeat import drift_in_comparison
from stillsame.checks.timing import timed
from stillsame.comparison.causes.labels import A_AND_B, SideLabels
from stillsame.comparison.inputs.judge import with_inputs_told_apart
from stillsame.comparison.quantisation.judge import compare_maybe_quantised
from stillsame.comparison.result import Result, report_of
from stillsame.comparison.settings import compare_with_settings
from stillsame.comparison.side import Side
from stillsame.core.capabilities import (
    Renamable,
    environment_of,
    fitted_to,
    needs,
    notes_of,
)
from stillsame.core.gap import measure
from stillsame.core.precision import precision_named
from stillsame.core.progress import announce
from stillsame.core.runner import Inputs, Runner
from stillsame.core.values import paired_paths
from stillsame.errors import UsageError
from stillsame.report import AcceptRules, Report
from stillsame.targets.spec import TargetSpec
from stillsame.wording import count

_BACKWARD = SideLabels("gradients", "two-models", "a", "b", "going backward", backward=True)


@dataclass(frozen=True)
class Options:
    """How to judge, whatever the sides are. `stillsame.compare` describes each."""

    accept: AcceptRules = field(default_factory=lambda: AcceptRules(None))
    tolerance: float | None = None
    names: Mapping[str, str] | None = None
    gradients: bool = False
    timing: bool = False
    timing_budget: float | None = None
    search: bool = False
    max_length: int | None = None
    checks: Collection[str] | None = None
    """None is every check that applies."""
    precision: str | None = None
    """That of `b`."""
    precision_a: str | None = None

    def for_targets(self, specs: tuple[TargetSpec, TargetSpec]) -> Options:
        """With the precisions that the targets name. An unknown one is refused."""
        given = None if self.precision is None else precision_named(self.precision).name
        if given and specs[1].precision not in (None, given):
            raise UsageError(
                f"The precision of b is given twice, as {given} and as {specs[1].precision}. Remove one."
            )
        return replace(self, precision=given or specs[1].precision, precision_a=specs[0].precision)

    def wants(self, check: str) -> bool:
        return self.checks is None or check in self.checks

    @property
    def runs_networks(self) -> bool:
        """These checks rest on the outputs, so `outputs` comes with them."""
        return self.gradients or self.timing or any(map(self.wants, ("outputs", "config", "length")))


@reporting("outputs")
def compare_models(
    a: object,
    b: object,
    inputs: object,
    options: Options,
    *,
    batches: Iterable[object] | None = None,
    inputs_b: object = None,
    reset: Callable[[Any], object] | None = None,
) -> Report:
    given = arguments.all_batches(inputs, batches)
    if inputs_b is not None and batches is not None:
        raise UsageError("inputs_b goes with inputs alone. Leave out batches, and compare once for each.")
    with running(a, "a", reset) as first, running(b, "b", reset) as second:
        first, second = fitted_to(first, second), fitted_to(second, first)
        if options.names is not None:
            second = needs(second, Renamable).renamed(arguments.reversed_names(options.names, first, second))
        alone = {"inputs_b": inputs_b, "timing": options.timing, "timing_budget": options.timing_budget}
        report = sharded.compare(
            first, second, given, gradients=options.gradients, tolerance=options.tolerance, options=alone
        )
        if report is None:
            given_b = given if inputs_b is None else [arguments.one_batch(inputs_b)]
            report = _report(first, second, list(zip(given, given_b, strict=True)), options)
        return options.accept.apply(report)


def _report(first: Runner, second: Runner, batches: list[tuple[Inputs, Inputs]], options: Options) -> Report:
    """On each batch: the outputs (see comparison/pipeline.py), drift, and what was asked for besides."""
    found: dict[str, list[Result]] = defaultdict(list)
    explained, alike = False, 0
    for number, (for_a, for_b) in enumerate(batches):
        announce("running both models", number, len(batches))
        a, b = Side(first, for_a, options.precision_a), Side(second, for_b, options.precision)
        if explained and _differ_in_values_alone(a, b):
            alike += 1
            continue
        outputs = unless_out_of_resources(_outputs, a, b, options.tolerance)
        explained = explained or _adds_nothing(outputs, found["outputs"], options.accept)
        found["outputs"].append(outputs)
        found["repeat"] += [
            unless_out_of_resources(drift_in_comparison, *side) for side in ((a, "a"), (b, "b"))
        ]
        if options.gradients:
            found["gradients"].append(unless_out_of_resources(_gradients, a, b, outputs, options.tolerance))
        if number == 0 and (options.timing or options.timing_budget is not None):
            found["cost"].append(unless_out_of_resources(attempted, timed, a, b, options.timing_budget))
    results = {name: Result.worst(parts) for name, parts in found.items()}
    outputs, drifting = results["outputs"], results.pop("repeat")
    if alike:
        outputs.notes.append(
            f"The outputs are unequal in {count(alike, 'more batch', 'more batches')}, which was "
            "not explained: the cause was already confirmed twice. Fix it, and compare again."
        )
    outputs.notes += [*notes_of(first, "a"), *notes_of(second, "b")]
    if unsteady := [finding for finding in outputs.findings if finding.check == "repeat"]:
        outputs.findings = [finding for finding in outputs.findings if finding.check != "repeat"]
        results = {"repeat": Result("differs", findings=unsteady), **results}
    elif drifting.findings:
        results = {"repeat": drifting, **results}
    elif drifting.status == "inconclusive" != outputs.status:
        results["repeat"] = drifting
    environments = {"a": environment_of(first), "b": environment_of(second)}
    return replace(report_of(results), environments=environments)


def _outputs(a: Side, b: Side, tolerance: float | None) -> Result:
    one_runs = a.native.failure is None or b.native.failure is None
    for name, side in (("a", a), ("b", b)):
        arguments.require_fitting_inputs(side, name, known_to_fit=one_runs and a.inputs is b.inputs)
    compare = partial(compare_maybe_quantised, labels=A_AND_B, tolerance=tolerance)
    return narrow_compiled(
        a, b, with_inputs_told_apart(a, b, partial(compare_with_settings, compare=compare))
    )


def _adds_nothing(result: Result, earlier: list[Result], accept: AcceptRules) -> bool:
    """It only confirms known causes again, and those decide the verdict whatever later batches show."""
    known = {(f.kind, f.where) for part in earlier for f in part.findings if f.confirmed}
    again = all(finding.confirmed and (finding.kind, finding.where) in known for finding in result.findings)
    return again and not all(map(accept.covers, result.findings))


def _differ_in_values_alone(a: Side, b: Side) -> bool:
    x, y = a.native.outputs, b.native.outputs
    gaps = (measure(x[path], y[other]) for path, other in paired_paths(x, y))
    return 0 < max((gap.distance for gap in gaps), default=0.0) < math.inf


def _gradients(a: Side, b: Side, outputs: Result, tolerance: float | None) -> Result:
    if outputs.findings:
        return Result("inconclusive", "the outputs differ already")
    return attempted(same_gradients, a, b, _BACKWARD, tolerance).as_requested()
