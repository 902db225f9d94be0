"""Both sides in float64: rounding shrinks as precision grows, and a changed formula does not."""

from __future__ import annotations

from stillsame.comparison.fault import Outcome
from stillsame.comparison.measurements import FLOAT32_UNIT, ROUNDING_SLACK, Measurements
from stillsame.comparison.noise import NoiseBudget, roots
from stillsame.core.runner import Perturbation, Plan
from stillsame.core.values import unit_roundoff

# A nudge moves each constant by a full unit, over twice what rounding it does on average.
_PERTURBATION_SLACK = 4
_PERTURBATION_TRIALS = 3
# A gap this many times past its allowance needs no second measurement of the noise.
_BEYOND_DOUBT = 1e3
_FLOAT64_SLACK = ROUNDING_SLACK * unit_roundoff("float64") / FLOAT32_UNIT


def judge_formulas(measured: Measurements) -> Outcome:
    noise = NoiseBudget(measured.padding)
    if not noise.differ(measured.exact_pair):
        return Outcome("rounding")
    if not _repeatable(measured):  # then no second run could measure noise
        return Outcome("differs", faults=measured.located(measured.float64, noise))
    note = _allow_for_constants(measured, noise)
    if 0 < noise.largest(measured.exact_pair) < FLOAT32_UNIT:  # cancellation reaches float64 too
        measured.add_perturbed(noise, Perturbation(0, results=True), _FLOAT64_SLACK)
    if not noise.differ(measured.exact_pair):
        return Outcome("rounding", notes=[note])
    faults = measured.located(measured.float64, noise)
    if real := [fault for fault in faults if fault.nature != "tie"]:
        return Outcome("differs", faults=real)
    place = faults[0].where or "the top level"
    return Outcome(
        "rounding", notes=[f"A near-tie at {place} flips on rounding alone. No layer is at fault."], tie=True
    )


def _repeatable(measured: Measurements) -> bool:
    a, b = measured.sides.values()
    if a.runner is b.runner:
        return False
    twice = [roots(measured.exact(name), measured.exact(name, layers=True)) for name in "ab"]
    return not any(map(NoiseBudget(measured.padding, floor=FLOAT32_UNIT).differ, twice))


def _allow_for_constants(measured: Measurements, noise: NoiseBudget) -> str:
    """Measure what it would do to round the constants that only one side has, as folding does."""
    a, b = (measured.exact(name, layers=True).arithmetic for name in "ab")
    if a.partly_native or b.partly_native:
        measured.add_rounding(noise, Plan())
        note = (
            "Part of the model does not run in float64, so the gap was held against the model's own rounding."
        )
    else:
        noise.ceilings = {path: _most_folding_explains(measured, path) for path in measured.gaps}
        note = "The gap left in float64 is of the size that constants rounded in advance explain."
    for trial in range(_PERTURBATION_TRIALS):
        measured.add_perturbed(noise, Perturbation(trial, a.constants & b.constants), _PERTURBATION_SLACK)
        left = list(noise.excesses(measured.exact_pair, "outputs"))
        limits = (min(_BEYOND_DOUBT * e.allowed, noise.ceilings.get(e.path_a, e.gap.distance)) for e in left)
        if not left or any(excess.gap.distance > limit for excess, limit in zip(left, limits, strict=True)):
            break
    return note


def _most_folding_explains(measured: Measurements, path: str) -> float:
    """A nudge that happens to flip a choice must not excuse everything."""
    rounding = sum(gaps[path].distance for name in "ab" if path in (gaps := measured.rounding(name)))
    return 2 * ROUNDING_SLACK * (rounding + ROUNDING_SLACK * FLOAT32_UNIT * measured.gaps[path].scale)
