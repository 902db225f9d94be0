"""Both sides in float64: rounding shrinks as precision grows, and a changed formula does not."""

from __future__ import annotations

from stillsame.backends.protocol import Nudge, Plan
from stillsame.judge.fault import Outcome
from stillsame.judge.measurements import FLOAT32_UNIT, ROUNDING_SLACK, Measurements
from stillsame.judge.yardstick import Yardstick, roots
from stillsame.trace.values import unit_roundoff

# A nudge moves each constant by a full unit, over twice what rounding it does on average.
_NUDGE_SLACK = 4
_NUDGE_TRIALS = 3
# A gap this many times past its allowance needs no second measurement of the noise.
_BEYOND_DOUBT = 1e3
_FLOAT64_SLACK = ROUNDING_SLACK * unit_roundoff("float64") / FLOAT32_UNIT


def judge_formulas(measured: Measurements) -> Outcome:
    yardstick = Yardstick(measured.padding)
    if not yardstick.differ(measured.exact_pair):
        return Outcome("rounding")
    if not _repeatable(measured):  # then no second run could measure noise
        return Outcome("differs", faults=measured.located(measured.float64, yardstick))
    note = _allow_for_constants(measured, yardstick)
    if 0 < yardstick.largest(measured.exact_pair) < FLOAT32_UNIT:  # cancellation reaches float64 too
        measured.add_nudged(yardstick, Nudge(0, results=True), _FLOAT64_SLACK)
    if not yardstick.differ(measured.exact_pair):
        return Outcome("rounding", notes=[note])
    faults = measured.located(measured.float64, yardstick)
    if real := [fault for fault in faults if fault.nature != "tie"]:
        return Outcome("differs", faults=real)
    place = faults[0].where or "the top level"
    return Outcome(
        "rounding", notes=[f"A near-tie at {place} flips on rounding alone. No layer is at fault."], tie=True
    )


def _repeatable(measured: Measurements) -> bool:
    a, b = measured.sides.values()
    if a.subject is b.subject:
        return False
    twice = [roots(measured.exact(name), measured.exact(name, layers=True)) for name in "ab"]
    return not any(map(Yardstick(measured.padding, floor=FLOAT32_UNIT).differ, twice))


def _allow_for_constants(measured: Measurements, yardstick: Yardstick) -> str:
    """Measure what it would do to round the constants that only one side has, as folding does."""
    a, b = (measured.exact(name, layers=True).arithmetic for name in "ab")
    if a.partly_native or b.partly_native:
        measured.add_rounding(yardstick, Plan())
        note = (
            "Part of the model does not run in float64, so the gap was held against the model's own rounding."
        )
    else:
        yardstick.ceilings = {path: _most_folding_explains(measured, path) for path in measured.gaps}
        note = "The gap left in float64 is of the size that constants rounded in advance explain."
    for trial in range(_NUDGE_TRIALS):
        measured.add_nudged(yardstick, Nudge(trial, a.constants & b.constants), _NUDGE_SLACK)
        left = list(yardstick.excesses(measured.exact_pair, "outputs"))
        limits = (
            min(_BEYOND_DOUBT * e.allowed, yardstick.ceilings.get(e.path_a, e.gap.distance)) for e in left
        )
        if not left or any(excess.gap.distance > limit for excess, limit in zip(left, limits, strict=True)):
            break
    return note


def _most_folding_explains(measured: Measurements, path: str) -> float:
    """A nudge that happens to flip a choice must not excuse everything."""
    rounding = sum(gaps[path].distance for name in "ab" if path in (gaps := measured.rounding(name)))
    return 2 * ROUNDING_SLACK * (rounding + ROUNDING_SLACK * FLOAT32_UNIT * measured.gaps[path].scale)
