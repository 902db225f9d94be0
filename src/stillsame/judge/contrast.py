"""The one question behind every check: do these two give the same results?"""

from __future__ import annotations

from dataclasses import replace

from stillsame.judge import form
from stillsame.judge.failure import failure_fault
from stillsame.judge.fault import Fault, Outcome
from stillsame.judge.measurements import Measurements, output_gaps
from stillsame.judge.rounding import rounding_or_change
from stillsame.judge.side import Side
from stillsame.trace.gap import measure
from stillsame.trace.padding import Padding
from stillsame.trace.values import output_name, paired_paths, unit_roundoff
from stillsame.wording import count, listing, scientific


def contrast(a: Side, b: Side, tolerance: float | None = None) -> Outcome:
    try:
        return _contrast(a, b, tolerance)
    finally:
        a.forget()
        b.forget()


def _contrast(a: Side, b: Side, tolerance: float | None) -> Outcome:
    if failure := a.native.failure:
        fault = failure_fault(failure, a, None)
        return Outcome("differs", faults=[replace(fault, side="a")])
    if failure := b.native.failure:
        return Outcome("differs", faults=[failure_fault(failure, b, a)])
    dtypes = {side.subject.dtype for side in (a, b) if side.subject.dtype}
    round_to = max(dtypes, key=unit_roundoff) if len(dtypes) > 1 else None
    structure = form.structure_fault(a.native.outputs, b.native.outputs)
    exported = a.subject.exported or b.subject.exported
    dtype = form.dtype_fault(a, b, cast=round_to is not None or tolerance is not None)
    padding = Padding.of(a.native.root.inputs)
    outcome = _numbers(a, b, padding, round_to, tolerance)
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


def _numbers(a: Side, b: Side, padding: Padding, round_to: str | None, tolerance: float | None) -> Outcome:
    gaps = output_gaps(a.native, b.native, padding)
    if not any(gaps.values()):
        return Outcome("identical")
    path = max(gaps, key=lambda p: gaps[p].relative)
    gap = gaps[path].relative
    if tolerance is not None and gap <= tolerance:
        return Outcome(
            "rounding", f"gap {scientific(gap)} in {output_name(path)}, within the tolerance of {tolerance:g}"
        )
    outcome = rounding_or_change(Measurements(a, b, padding, round_to))
    if tolerance is not None and not outcome.faults:
        evidence = {"output": output_name(path), "gap": gap, "tolerance": tolerance}
        return Outcome("differs", faults=[Fault("tolerance", None, evidence=evidence)], notes=outcome.notes)
    return outcome


def _masked_positions(a: Side, b: Side, padding: Padding) -> list[str]:
    x, y = a.native.outputs, b.native.outputs
    masked = ((x[p], y[q], keep) for p, q in paired_paths(x, y) if (keep := padding.keep(x[p])) is not None)
    if not any(measure(leaf_a, leaf_b, ~keep) for leaf_a, leaf_b, keep in masked):
        return []
    return [f"{count(padding.excluded, 'position')} masked by {listing(padding.masks)} went unjudged."]
