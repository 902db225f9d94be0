"""The one question behind every check: do these two give the same results?"""

from __future__ import annotations

from dataclasses import replace

from stillsame.comparison import form
from stillsame.comparison.added_error import added_errors
from stillsame.comparison.causes import finding_for
from stillsame.comparison.causes.labels import A_AND_B, SideLabels
from stillsame.comparison.failure import failure_fault
from stillsame.comparison.fault import Fault, Outcome
from stillsame.comparison.measurements import Measurements
from stillsame.comparison.noise import NoiseBudget, roots
from stillsame.comparison.result import Result
from stillsame.comparison.rounding import rounding_or_change
from stillsame.comparison.side import Side
from stillsame.core.capabilities import after_calls, state_of
from stillsame.core.gap import measure
from stillsame.core.padding import Padding
from stillsame.core.progress import announce
from stillsame.core.runner import Plan
from stillsame.core.shared_work import sharing
from stillsame.core.values import output_name, paired_paths, same_tree, unit_roundoff
from stillsame.wording import count, listing, scientific


def _outcome(a: Side, b: Side, tolerance: float | None = None, *, ports: bool = False) -> Outcome:
    """`ports`: the two may be written differently, as two models may and a model and its copy may not."""
    try:
        with sharing():
            return _contrast(a, b, tolerance, ports=ports)
    finally:
        a.forget()
        b.forget()


def agree_in_float64(a: Side, b: Side) -> bool:
    """The sides keep these runs for their next contrast."""
    announce("running in float64")
    plan = Plan("float64", round_to=_narrower_dtype(a, b))
    runs = a.baseline(plan), b.baseline(plan)
    noise = NoiseBudget(Padding.of(a.native.root.inputs))
    return not any(run.failure for run in runs) and not noise.differ(roots(*runs))


def _narrower_dtype(a: Side, b: Side) -> str | None:
    dtypes = {side.runner.info.dtype for side in (a, b) if side.runner.info.dtype}
    return max(dtypes, key=unit_roundoff) if len(dtypes) > 1 else None


def _contrast(a: Side, b: Side, tolerance: float | None, *, ports: bool) -> Outcome:
    if failure := a.native.failure:
        fault = failure_fault(failure, a, None)
        return Outcome("differs", faults=[replace(fault, side="a")])
    if failure := b.native.failure:
        return Outcome("differs", faults=[failure_fault(failure, b, a)])
    round_to = _narrower_dtype(a, b)
    structure = form.structure_fault(a.native.outputs, b.native.outputs)
    exported = a.runner.info.exported or b.runner.info.exported
    dtype = form.dtype_fault(a, b, cast=round_to is not None or tolerance is not None)
    padding = Padding.of(a.native.root.inputs)
    outcome = _numbers(Measurements(a, b, padding, round_to, ports=ports or exported), tolerance)
    outcome.notes += _masked_positions(a, b, padding)
    if structure is not None and exported:
        structure, unpaired = form.after_export(a.native.outputs, b.native.outputs)
        outcome.notes += unpaired
    if dtype is not None:  # a narrower output also rounds more; that is one cause
        outcome.faults = [fault for fault in outcome.faults if fault.nature != "arithmetic"]
    outcome.faults[:0] = [fault for fault in (structure, dtype) if fault is not None]
    if reason := form.left_unjudged(a.native.outputs, b.native.outputs):
        return Outcome("inconclusive", reason, outcome.faults, outcome.notes)
    if outcome.faults and outcome.status != "inconclusive":
        outcome.status, outcome.reason = "differs", None
    return outcome


def _numbers(measured: Measurements, tolerance: float | None) -> Outcome:
    if not any(measured.gaps.values()):
        return Outcome("identical")
    path = max(measured.gaps, key=lambda p: measured.gaps[p].relative)
    gap = measured.gaps[path].relative
    if tolerance is not None and gap <= tolerance:
        outcome = Outcome(
            "rounding", f"within the tolerance of {tolerance:g}: {measured.in_words(exact=False)}"
        )
    else:
        outcome = rounding_or_change(measured)
    if tolerance is not None and gap > tolerance and not outcome.faults:
        evidence = {**measured.evidence(), "output": output_name(path), "gap": gap, "tolerance": tolerance}
        outcome = Outcome(
            "differs", faults=[Fault("tolerance", None, evidence=evidence)], notes=outcome.notes
        )
    if tolerance is not None or measured.float64.round_to or measured.quantised:
        _rank_layers(outcome, measured)
    return outcome


def _rank_layers(outcome: Outcome, measured: Measurements) -> None:
    """The change was made on purpose, so what the user needs is where it costs most."""
    ranked = added_errors(measured.sides["a"], measured.sides["b"], measured.padding)
    if ranked:
        layers = listing(
            (f"{layer['where']} ({scientific(layer['error'])})" for layer in ranked[:5]), limit=5
        )
        outcome.notes.append(f"On equal inputs, the layers that add the most error are {layers}.")
        for fault in outcome.faults[:1]:
            fault.evidence["added_errors"] = ranked


def _masked_positions(a: Side, b: Side, padding: Padding) -> list[str]:
    x, y = a.native.outputs, b.native.outputs
    masked = ((x[p], y[q], keep) for p, q in paired_paths(x, y) if (keep := padding.keep(x[p])) is not None)
    if not any(measure(leaf_a, leaf_b, ~keep) for leaf_a, leaf_b, keep in masked):
        return []
    return [f"{count(padding.excluded, 'position')} masked by {listing(padding.masks)} went unjudged."]


def _results_differ(a: Side, b: Side) -> bool:
    return not (a.native.failure or b.native.failure or same_tree(a.native.outputs, b.native.outputs))


def self_disagreement(a: Side, b: Side, names: tuple[str, ...]) -> Result | None:
    """Where two runs differ, the named sides run again: they may not even agree with themselves."""
    if not _results_differ(a, b):
        return None
    for side, name in zip((a, b), names, strict=False):
        again = Side(side.runner, side.inputs)
        if not again.native.failure and not _results_differ(side, again):
            continue
        labels = SideLabels(
            "repeat", "same-run", "the first run", "the second run", f"between two runs of {name}"
        )
        if findings := compare_steady_sides(side, again, labels).findings:
            return Result("inconclusive", f"{name} disagrees with itself", findings)
    return None


def compare_sides(a: Side, b: Side, labels: SideLabels, tolerance: float | None) -> Result:
    """A model that disagrees with itself must not get the other model, or the operation, blamed."""
    with sharing():
        # Two that agree in float64, and natively to plain rounding, have shown that they are steady.
        steady = tolerance is None and _results_differ(a, b) and agree_in_float64(a, b)
        if not steady and (own := self_disagreement(a, b, (labels.a, labels.b))):
            return own
        outcome = _outcome(a, b, tolerance, ports=labels.relation == "two-models")
    doubtful = outcome.status != "rounding" or outcome.notes
    if steady and doubtful and (own := self_disagreement(a, b, (labels.a, labels.b))):
        return own
    for fault in outcome.faults if labels.relation != "two-models" else ():
        fault.cache = _is_cache(fault, b)
    return _result(outcome, labels)


def _is_cache(fault: Fault, side: Side) -> bool:
    """The attribute at fault is one that the model fills in by itself as it runs."""
    if (
        not fault.attributes
        or fault.attributes[0].attribute.saved
        or side.native.failure
        or not side.native.changed_state
    ):
        return False
    before = fault.attributes[0].b
    after = state_of(after_calls(side.runner, side.inputs, 1)).attributes.get(
        fault.attributes[0].attribute.path
    )
    if after is None or not after.holds_tensors:
        return False
    return before is None or not same_tree(before.read(None), after.read(None))


def compare_steady_sides(
    a: Side, b: Side, labels: SideLabels = A_AND_B, tolerance: float | None = None
) -> Result:
    return _result(_outcome(a, b, tolerance), labels)


def _result(outcome: Outcome, labels: SideLabels) -> Result:
    findings = [finding_for(fault, labels) for fault in outcome.faults]
    return Result(outcome.status, outcome.reason, findings, outcome.notes, faults=outcome.faults)
