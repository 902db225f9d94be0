"""Decides whether a gap between two models is rounding. docs/verdicts.md gives the reasoning."""

from __future__ import annotations

import math

from stillsame.comparison.arithmetic import blame_arithmetic, judge_arithmetic
from stillsame.comparison.fault import Fault, Outcome
from stillsame.comparison.formulas import judge_formulas
from stillsame.comparison.measurements import FLOAT32_UNIT, Measurements
from stillsame.comparison.noise import NoiseBudget, roots
from stillsame.core.progress import announce
from stillsame.core.runner import Plan
from stillsame.core.values import unit_roundoff


def rounding_or_change(measured: Measurements) -> Outcome:
    """For two sides whose native outputs differ."""
    announce("running in float64")
    errors = [failure.error for name in "ab" if (failure := measured.exact(name).failure)]
    if errors:
        outcome = _without_float64(measured, errors)
    else:
        outcome = judge_formulas(measured)
        if not outcome.faults and not outcome.tie:
            notes, outcome = outcome.notes, judge_arithmetic(measured)
            outcome.notes[:0] = notes
    evidence = measured.evidence() if outcome.faults else {}
    for fault in outcome.faults:
        fault.evidence = {**evidence, **fault.evidence}
        if measured.quantised and fault is outcome.faults[0] and fault.nature == "code":
            fault.nature = "quantised"
    outcome.notes += measured.notes
    if outcome.status == "rounding":
        outcome.reason = measured.in_words()
    return outcome


def _without_float64(measured: Measurements, errors: list[str]) -> Outcome:
    """All that is left is the other side's own rounding, if that can be measured."""
    neither = len(errors) == len(measured.sides)
    why = f"{'neither model runs' if neither else 'one model does not run'} in float64 ({errors[0]})"
    if neither and all(gap.distance < math.inf for gap in measured.gaps.values()):
        return Outcome("inconclusive", f"{measured.in_words()}; rounding could not be measured, as {why}")
    noise = NoiseBudget(measured.padding, floor=FLOAT32_UNIT)
    measured.add_rounding(noise, Plan())
    if noise.differ(measured.native_pair):
        plain = [side.baseline(Plan("plain")) for side in measured.sides.values()]
        if not any(run.failure for run in plain) and not noise.differ(roots(*plain)):
            return blame_arithmetic(measured, Plan("plain"), overflow=False)
        faults = measured.located(Plan(), noise) or [Fault("remainder", None)]
        return Outcome("differs", faults=faults, notes=[f"Cancellation was not excluded, as {why}."])
    if any(
        unit_roundoff(side.runner.info.dtype or "float32") > FLOAT32_UNIT for side in measured.sides.values()
    ):
        return Outcome("inconclusive", f"16-bit rounding can hide a real change, and {why}")
    return Outcome("rounding", notes=[f"The gap was held against the model's own rounding alone, as {why}."])
