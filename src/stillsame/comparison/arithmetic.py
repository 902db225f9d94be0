"""The formulas agree in float64. One side may still compute them worse than its precision demands."""

from __future__ import annotations

import math

from stillsame.comparison.fault import Fault, Outcome
from stillsame.comparison.measurements import FLOAT32_UNIT, ROUNDING_SLACK, Measurements
from stillsame.comparison.noise import FEW_VALUES, NoiseBudget
from stillsame.core.progress import announce
from stillsame.core.runner import Perturbation, Plan
from stillsame.core.values import unit_roundoff
from stillsame.wording import scientific

_PLAIN = Plan("plain")
# An ordinary model's outputs are off by a few roundings. Past this many, the size needs a reason.
_ORDINARY_ROUNDINGS = 1000
# Outputs that share not one digit cannot vouch for a model, whatever the reason.
_MEANINGLESS = 0.5
# With fewer than two digits left, rounding that the other side avoids is a fault.
_HARMFUL = 1e-2


def judge_arithmetic(measured: Measurements) -> Outcome:
    if any(gap.distance == math.inf and gap.size for gap in measured.gaps.values()):
        return blame_arithmetic(measured, Plan(), overflow=True)
    casts = [measured.exact(name).arithmetic.narrow_casts for name in "ab"]
    unit = max(
        map(
            unit_roundoff,
            {*casts[0], *casts[1], *(s.runner.info.dtype or "float32" for s in measured.sides.values())},
        )
    )
    largest = max(gap.relative for gap in measured.gaps.values())
    ordinary = largest < min(_ORDINARY_ROUNDINGS * unit, _MEANINGLESS) and not _lopsided(measured)
    if ordinary and casts[0] == casts[1]:
        return Outcome("rounding")
    announce("running without narrow casts and fused paths")
    plain = [side.baseline(_PLAIN) for side in measured.sides.values()]
    if not any(run.failure for run in plain):
        if _one_side_casts(measured) and _plain_runs_do_better(measured, slack=2):
            return blame_arithmetic(measured, _PLAIN, overflow=False)
        if ordinary:
            return Outcome("rounding")
        choices = zip(plain, map(measured.exact, "ab"), strict=True)
        if any(run.arithmetic.choices != exact.arithmetic.choices for run, exact in choices):
            note = "Rounding flips a near-tie in an argmax, top-k or router; in float64 the models agree."
            return Outcome("rounding", notes=[f"{note} No layer is at fault."])
    fused = not any(run.failure for run in plain) and _plain_runs_do_better(measured, slack=ROUNDING_SLACK)
    if not fused and _one_side_loses_digits(measured):
        return blame_arithmetic(measured, None, overflow=False)
    if largest < _MEANINGLESS and _emulated_rounding_explains(measured, unit):
        note = "Large terms cancel or add up, so rounding is larger than usual; in float64 the models agree."
        return Outcome("rounding", notes=[note])
    if fused:
        return blame_arithmetic(measured, _PLAIN, overflow=False)
    return Outcome(
        "inconclusive",
        f"the models agree in float64, yet their relative gap of {scientific(largest)} is too large to put "
        "down to rounding; compare them in a wider dtype",
    )


def _lopsided(measured: Measurements) -> bool:
    """The gap is far more than the better side's own rounding."""
    return any(
        gap.distance
        > ROUNDING_SLACK * min(measured.rounding(name).get(path, gap).distance for name in "ab")
        + ROUNDING_SLACK * FLOAT32_UNIT * gap.scale
        for path, gap in measured.gaps.items()
    )


def _one_side_loses_digits(measured: Measurements) -> bool:
    """In one dtype, one side keeps digits that matter and the other loses them."""
    if measured.float64.round_to:
        return False
    for path, gap in measured.gaps.items():
        better, worse = sorted(measured.rounding(name).get(path, gap).distance for name in "ab")
        slack = ROUNDING_SLACK * (1 if gap.size >= FEW_VALUES else ROUNDING_SLACK)
        unit = unit_roundoff(getattr(measured.sides["a"].native.outputs[path], "dtype", "float32"))
        if gap.relative > _HARMFUL and worse > slack * max(better, unit * gap.scale / 2):
            return True
    return False


def _one_side_casts(measured: Measurements) -> bool:
    """Where both lose digits to one narrow dtype, that is simply the precision that they work in."""
    a, b = (measured.exact(name).arithmetic.narrow_casts for name in "ab")
    return a != b or (
        bool(a) and min(map(measured.largest_rounding, "ab")) < ROUNDING_SLACK**2 * FLOAT32_UNIT
    )


def _plain_runs_do_better(measured: Measurements, *, slack: float) -> bool:
    """Honest rounding, cancellation included, stays when casts and fused paths are taken out."""
    noise = NoiseBudget(measured.padding, floor=FLOAT32_UNIT)
    measured.add_rounding(noise, _PLAIN, slack=slack, layers=False)
    noise.add_noise("a", measured.exact("a"), measured.exact("b"), slack)  # folded constants
    return noise.differ(measured.native_pair)


def _emulated_rounding_explains(measured: Measurements, unit: float) -> bool:
    noise = NoiseBudget(measured.padding, floor=FLOAT32_UNIT)
    measured.add_perturbed(
        noise, Perturbation(0, results=True), 4 * ROUNDING_SLACK * unit / FLOAT32_UNIT, layers=False
    )
    return not noise.differ(measured.native_pair)


def blame_arithmetic(measured: Measurements, honest: Plan | None, *, overflow: bool) -> Outcome:
    """`honest`: the plan under which both sides round as they should. None if only the better side does."""
    worse = max(
        "ba", key=lambda name: math.inf if measured.exact(name).failure else measured.largest_rounding(name)
    )
    noise = NoiseBudget(measured.padding, floor=FLOAT32_UNIT)
    measured.add_rounding(noise, honest or Plan(), of="ab" if honest else "ab".replace(worse, ""))
    found = [fault for fault in measured.located(Plan(), noise) if fault.call]
    fault = found[0] if found else Fault("arithmetic", None)
    if fault.nature != "state" or fault.attributes[0].attribute.role == "method":
        if fault.attributes and fault.call:
            fault.where, fault.attributes = fault.call.a.key.path, []
        fault.explanation = None
        fault.nature, fault.confirmed = "arithmetic", True  # the float64 or plain run undid it
    fault.side = "a" if worse == "a" else "b"
    fault.evidence.update(
        narrow_casts=sorted(measured.exact(worse).arithmetic.narrow_casts),
        overflow=overflow,
        loses_digits=honest is None,
        graph=measured.sides[worse].native.root.layer_type,
    )
    return Outcome("differs", faults=[fault])
