"""The one question behind every check: do these two give the same results?"""

from __future__ import annotations

from dataclasses import replace

from stillsame.backends.protocol import Plan
from stillsame.backends.shared_work import sharing
from stillsame.judge import form
from stillsame.judge.added_error import added_errors
from stillsame.judge.failure import failure_fault
from stillsame.judge.fault import Fault, Outcome
from stillsame.judge.measurements import Measurements
from stillsame.judge.rounding import rounding_or_change
from stillsame.judge.side import Side
from stillsame.judge.yardstick import Yardstick, roots
from stillsame.progress import announce
from stillsame.trace.gap import measure
from stillsame.trace.padding import Padding
from stillsame.trace.values import output_name, paired_paths, unit_roundoff
from stillsame.wording import count, listing, scientific


def contrast(a: Side, b: Side, tolerance: float | None = None, *, ports: bool = False) -> Outcome:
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
    yardstick = Yardstick(Padding.of(a.native.root.inputs))
    return not any(run.failure for run in runs) and not yardstick.differ(roots(*runs))


def _narrower_dtype(a: Side, b: Side) -> str | None:
    dtypes = {side.subject.dtype for side in (a, b) if side.subject.dtype}
    return max(dtypes, key=unit_roundoff) if len(dtypes) > 1 else None


def _contrast(a: Side, b: Side, tolerance: float | None, *, ports: bool) -> Outcome:
    if failure := a.native.failure:
        fault = failure_fault(failure, a, None)
        return Outcome("differs", faults=[replace(fault, side="a")])
    if failure := b.native.failure:
        return Outcome("differs", faults=[failure_fault(failure, b, a)])
    round_to = _narrower_dtype(a, b)
    structure = form.structure_fault(a.native.outputs, b.native.outputs)
    exported = a.subject.exported or b.subject.exported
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
