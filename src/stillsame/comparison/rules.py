"""Rounding or change: the one set of rules, for live runs and for traces. docs/verdicts.md gives reasons."""

from __future__ import annotations

import math
from dataclasses import replace

from stillsame.comparison import form
from stillsame.comparison.evidence import SIDES, Evidence, SideName
from stillsame.comparison.fault import Fault
from stillsame.comparison.noise import (
    FEW_VALUES,
    FLOAT32_UNIT,
    HARMFUL,
    MEANINGLESS,
    ORDINARY_ROUNDINGS,
    ROUNDING_SLACK,
    allowance,
    most_a_cast_costs,
)
from stillsame.comparison.result import Result
from stillsame.core.gap import Gap
from stillsame.core.values import output_name, unit_roundoff
from stillsame.report.prose import sizes
from stillsame.wording import count, listing, scientific

# A fused kernel rounds many times where the emulation rounds once.
_EMULATION_SLACK = 4 * ROUNDING_SLACK


def judge(evidence: Evidence, tolerance: float | None) -> Result:
    """The form of the outputs comes first, then their numbers."""
    structure, notes = form.structure(evidence)
    dtype = form.dtype(evidence, cast=evidence.is_cast or evidence.states_precision or tolerance is not None)
    result = _numbers(evidence, tolerance)
    if dtype and (rest := [f for f in result.findings if f.kind != "precision-cast"]) != result.findings:
        # A narrower output also rounds more, and that is one cause.
        result = replace(result, status=result.status if rest else "rounding", findings=rest, faults=[])
    parts = [Result.of([structure], evidence.labels)] if structure else []
    parts += [evidence.blamed(dtype)] if dtype else []
    if why := form.left_unjudged(evidence):
        parts.insert(0, Result("inconclusive", why))
    result = Result.worst([*parts, result])
    result.notes += [*evidence.notes, *notes]
    return result


def _numbers(evidence: Evidence, tolerance: float | None) -> Result:
    if not any(evidence.gaps.values()):
        return Result("identical", resolution=_resolution_of_bits(evidence))
    if tolerance is not None and _largest_gap(evidence) <= tolerance and _is_even(evidence, tolerance):
        within = f"within the tolerance of {tolerance:g}: {_in_words(evidence, exact=False)}"
        result = evidence.self_disagreement() or Result("rounding", within, resolution=tolerance)
    else:
        if (by_outputs := evidence.by_outputs_alone()) is not None:
            return _within(tolerance, evidence, by_outputs)
        result = _rounding_or_change(evidence)
        if result.agrees and (changed := evidence.change_within_rounding()):
            result = changed
        elif result.status != "inconclusive":
            result.resolution = evidence.resolution()
    result = _within(tolerance, evidence, result)
    if tolerance is not None or evidence.is_cast or evidence.quantised:
        _rank_layers(evidence, result)
    if evidence.is_cast:
        a, b = (f"{evidence.labels.name(side)} is {evidence.dtypes[side]}" for side in SIDES)
        result.notes.append(f"The dtypes differ: {a} and {b}. The cast's usual error counts as rounding.")
    return result


def _within(tolerance: float | None, evidence: Evidence, result: Result) -> Result:
    """A gap past the tolerance differs, even where it is rounding."""
    path = max(evidence.gaps, key=lambda p: evidence.gaps[p].relative)
    if tolerance is None or (gap := evidence.gaps[path].relative) <= tolerance or result.findings:
        return result
    figures = {**evidence.figures(), "output": output_name(path), "gap": gap, "tolerance": tolerance}
    return Result.of([Fault("tolerance", None, evidence=figures)], evidence.labels, result.notes)


def _resolution_of_bits(evidence: Evidence) -> float | None:
    """A change of less than one rounding may leave all bits as they were. Labels say nothing of sizes."""
    floats = [output.dtype for output in evidence.outputs["a"].values() if output.inexact]
    dtypes = filter(None, (*floats, *evidence.dtypes.values()))
    return max(map(unit_roundoff, dtypes)) if floats else None


def _is_even(evidence: Evidence, tolerance: float) -> bool:
    """A tolerance covers no other label, and no row or channel that is far off while the rest is near."""
    unequal = (path for path, gap in evidence.gaps.items() if gap)
    return all(evidence.outputs["a"][p].inexact and evidence.local_gap(p) <= tolerance for p in unequal)


def _rounding_or_change(evidence: Evidence) -> Result:
    lacking = [side for side in SIDES if evidence.float64_run(side).refusal]
    # Either answer shows that both sides repeat, so only the doubtful cases pay for running them again.
    if not lacking and evidence.agrees_in_float64() and _is_plain_rounding(evidence):
        result = Result("rounding")
    elif decided := (None if lacking else evidence.proven_change()) or evidence.self_disagreement():
        return decided
    elif lacking:
        who = listing(map(evidence.labels.name, lacking))
        refusal = evidence.float64_run(lacking[0]).refusal
        result = _by_own_rounding(
            evidence, f"{who} do{'es' * (len(lacking) == 1)} not run in float64 ({refusal})"
        )
    else:
        result = _in_float64(evidence)
    if result.status == "rounding":
        result.reason = _in_words(evidence)
    return result


def _in_float64(evidence: Evidence) -> Result:
    """Rounding shrinks as precision grows, and a changed formula does not."""
    if evidence.agrees_in_float64():
        return _arithmetic(evidence)
    if doubt := evidence.float64_doubt():
        return _by_own_rounding(evidence, doubt)
    if changed := evidence.changed_formula():
        return changed
    result = _arithmetic(evidence)
    if any(run.has_islands and not run.partly_native for run in map(evidence.float64_run, SIDES)):
        return result
    result.notes.insert(
        0,
        "Part of a model does not run in float64, so the gap was compared with the model's normal "
        "rounding error. A smaller change could be missed."
        if any(evidence.float64_run(side).partly_native for side in SIDES)
        else "The gap left in float64 is of the size that constants rounded in advance explain.",
    )
    return result


def _by_own_rounding(evidence: Evidence, why: str) -> Result:
    """Float64 cannot settle it. What is left is the rounding of a side that does run there."""
    narrow = max(map(evidence.unit, SIDES)) > FLOAT32_UNIT
    if explained := evidence.explained_change():
        return explained
    if not rounding_is_known(evidence):
        if _largest_gap(evidence) > (MEANINGLESS if narrow else HARMFUL):
            return evidence.located_change()
        size = f"{_in_words(evidence)}{evidence.start_of_gap() or ''}"
        return Result("inconclusive", f"{size}; rounding could not be measured, as {why}")
    labels = [
        min(gap.relative, 1) for p, gap in evidence.gaps.items() if not evidence.outputs["a"][p].inexact
    ]
    # In 16 bits, rounding alone flips some labels.
    few_flips = narrow and sum(labels) <= MEANINGLESS * len(labels)
    if evidence.exceeds_own_rounding(floats_only=few_flips):
        if evidence.fused_paths_explain():
            return _blame(evidence)
        return replace(evidence.located_change(), notes=[f"Cancellation was not excluded, as {why}."])
    if narrow:
        reason = f"{_in_words(evidence)}; 16-bit rounding can hide a real change, and {why}"
        return Result("inconclusive", f"{reason}. Use one dtype on both sides, or give a tolerance")
    if start := evidence.start_of_gap():
        reason = f"{_in_words(evidence)}{start}; cancellation could not be excluded there, as {why}"
        return Result("inconclusive", reason)
    return Result(
        "rounding",
        notes=[
            f"The gap was only compared with the model's normal rounding error, as {why}. "
            "A smaller change could be missed."
        ],
    )


def rounding_is_known(evidence: Evidence) -> bool:
    """A float64 model's distance from itself says nothing of the other side's rounding."""
    measured = [side for side in SIDES if not evidence.float64_run(side).refusal]
    return len(measured) == 2 or any(evidence.unit(side) >= FLOAT32_UNIT for side in measured)


def _arithmetic(evidence: Evidence) -> Result:
    """The formulas agree. One side may still compute them worse than its precision demands."""
    if any(gap.distance == math.inf and gap.size for gap in evidence.gaps.values()):
        return _blame(evidence, overflow=True)
    if _is_plain_rounding(evidence):
        return Result("rounding")
    if _one_side_casts(evidence) and evidence.casts_explain():
        return _blame(evidence)
    if _is_ordinary(evidence) and not _is_lopsided(evidence):
        return Result("rounding")
    if tie := _near_tie(evidence):
        return tie
    emulated = evidence.emulated_rounding()
    if emulated is None and _is_ordinary(evidence):
        return Result("rounding")
    fused = evidence.fused_paths_explain()
    if not fused and (emulated is not None or evidence.is_cast) and _one_side_loses_digits(evidence):
        return _blame(evidence, loses_digits=True)
    largest = max(_size(evidence, path) for path in evidence.gaps)
    if emulated is not None and _is_within(evidence, emulated) and largest < MEANINGLESS:
        note = "Large terms cancel or add up, so rounding is larger than usual; in float64 the models agree."
        return Result("rounding", notes=[note])
    if fused:
        return _blame(evidence)
    if labels := [
        output_name(p) for p, gap in evidence.gaps.items() if gap and not evidence.outputs["a"][p].inexact
    ]:
        why = (
            f"the models agree in float64, yet differ in {listing(labels, 3)}, and no near-tie could be shown"
        )
        return Result("inconclusive", f"{why}; compare the scores that it is made from")
    return Result(
        "inconclusive",
        f"the models agree in float64, yet their relative gap of {scientific(largest)} is too large to put "
        "down to rounding; compare them in a wider dtype",
    )


def _near_tie(evidence: Evidence) -> Result | None:
    """An excuse like any other: the margin must lie within rounding, and pinning the choice close the gap."""
    flips = {side: flip for side in SIDES if (flip := evidence.flip(side))}
    margins = [flip.margin for flip in flips.values() if flip.margin is not None]
    if len(margins) < len(flips):
        why = "the models agree in float64, but an argmax, top-k or comparison comes out differently there"
        return Result("inconclusive", f"{why}; whether that is a near-tie could not be tested on this side")
    if not flips:
        return None
    unit, margin = max(map(evidence.unit, SIDES)), max(margins)
    unequal = [path for path, gap in evidence.gaps.items() if gap]
    if margin > most_a_cast_costs(unit):
        worse, *others = (
            side for side, flip in flips.items() if (flip.margin or 0) > margin / ROUNDING_SLACK
        )
        harmed = any(_size(evidence, path) > HARMFUL for path in unequal)
        return _blame(evidence, loses_digits=True, worse=worse) if harmed and not others else None
    usual = max(
        min(ORDINARY_ROUNDINGS * unit, most_a_cast_costs(unit)), min(ROUNDING_SLACK * margin, HARMFUL)
    )
    left = (
        flips[side].left.get(p, math.inf) if side in flips else evidence.own_error(side, p)
        for side in SIDES
        for p in unequal
    )
    if max(left) > usual:
        return None
    note = (
        "Rounding flips a near-tie in an argmax, top-k or router: its operands are off by "
        f"{scientific(margin)}, and with the choice pinned the gap goes. No layer is at fault."
    )
    return Result("rounding", notes=[note])


def _largest_gap(evidence: Evidence) -> float:
    return max(gap.relative for gap in evidence.gaps.values())


def _size(evidence: Evidence, path: str) -> float:
    """The relative gap, or the error of a row or channel that only one side gets wrong."""
    gap = evidence.gaps[path]
    if not gap or not evidence.outputs["a"][path].inexact:
        return float(bool(gap))
    better, worse = sorted(evidence.own_error(side, path) for side in SIDES)
    return max(gap.relative, worse if worse > max(HARMFUL, ROUNDING_SLACK / 2 * better) else 0.0)


def _is_ordinary(evidence: Evidence) -> bool:
    unit = max(map(evidence.unit, SIDES))
    most = min(ORDINARY_ROUNDINGS * unit, MEANINGLESS)
    return all(
        _size(evidence, path) < (min(most, most_a_cast_costs(unit, gap.size)) if evidence.is_cast else most)
        for path, gap in evidence.gaps.items()
    )


def _is_plain_rounding(evidence: Evidence) -> bool:
    a, b = (evidence.float64_run(side).narrow_casts for side in SIDES)
    return a == b and _is_ordinary(evidence) and not _is_lopsided(evidence)


def _own_errors(evidence: Evidence, path: str) -> list[float]:
    """Each side's distance from its float64 run, the smaller first."""
    return sorted(evidence.rounding(side).get(path, evidence.gaps[path]).distance for side in SIDES)


def _is_lopsided(evidence: Evidence) -> bool:
    """The gap is far more than the better side's own rounding. Between two dtypes that is expected."""
    exact = evidence.float64_gaps()
    return not evidence.is_cast and any(
        gap.distance - exact.get(path, Gap(0.0)).distance
        > ROUNDING_SLACK * (_own_errors(evidence, path)[0] + FLOAT32_UNIT * gap.scale)
        or _size(evidence, path) > max(HARMFUL, 2 * gap.relative)
        for path, gap in evidence.gaps.items()
        if gap
    )


def _one_side_loses_digits(evidence: Evidence) -> bool:
    """A cast costs far more than its dtype's rounding, or in one dtype one side alone keeps its digits."""
    unit = max(map(evidence.unit, SIDES))
    for path, gap in evidence.gaps.items():
        if not evidence.outputs["a"][path].inexact or (size := _size(evidence, path)) <= HARMFUL:
            continue
        if evidence.is_cast:
            if size > most_a_cast_costs(unit, gap.size) and (gap.size > 1 or size < MEANINGLESS):
                return True
            continue
        better, worse = sorted(evidence.own_error(side, path) for side in SIDES)
        slack = ROUNDING_SLACK * (1 if gap.size >= FEW_VALUES else ROUNDING_SLACK)
        if worse > slack * max(better, unit_roundoff(evidence.outputs["a"][path].dtype or "float32") / 2):
            return True
    return False


def _one_side_casts(evidence: Evidence) -> bool:
    """Where both lose digits to one narrow dtype, that is simply the precision that they work in."""
    a, b = (evidence.float64_run(side).narrow_casts for side in SIDES)
    least = min(_largest_rounding(evidence, side) for side in SIDES)
    return a != b or (bool(a) and least < ROUNDING_SLACK**2 * FLOAT32_UNIT)


def _is_within(evidence: Evidence, emulated: dict[str, float]) -> bool:
    slack = _EMULATION_SLACK * max(map(evidence.unit, SIDES)) / FLOAT32_UNIT
    return all(
        gap.distance <= allowance(slack * emulated.get(path, 0.0), gap, FLOAT32_UNIT)
        for path, gap in evidence.gaps.items()
    )


def _largest_rounding(evidence: Evidence, side: SideName) -> float:
    if evidence.float64_run(side).refusal:
        return math.inf
    return max(evidence.own_error(side, path) for path in evidence.gaps)


def _blame(
    evidence: Evidence, *, overflow: bool = False, loses_digits: bool = False, worse: SideName | None = None
) -> Result:
    if worse is None:
        worse = _worse_side(evidence, by_dtype=loses_digits and evidence.is_cast)
    casts = sorted(evidence.float64_run(worse).narrow_casts)
    facts = {"narrow_casts": casts, "overflow": overflow, "loses_digits": loses_digits}
    return evidence.blamed(Fault("arithmetic", None, side=worse, evidence=facts))


def _worse_side(evidence: Evidence, *, by_dtype: bool) -> SideName:
    a, b = (evidence.unit(side) if by_dtype else _largest_rounding(evidence, side) for side in SIDES)
    return "a" if a > b else "b"


def _rank_layers(evidence: Evidence, result: Result) -> None:
    """The change was made on purpose, so what the user needs is where it costs most."""
    if all(finding.check != "repeat" for finding in result.findings) and (
        ranked := evidence.costliest_layers()
    ):
        layers = listing(
            (f"{layer['where']} ({scientific(layer['error'])})" for layer in ranked[:5]), limit=5
        )
        result.notes.append(f"On equal inputs, the layers that add the most error are {layers}.")
        for finding in result.findings[:1]:
            finding.evidence["added_errors"] = ranked


def _in_words(evidence: Evidence, *, exact: bool = True) -> str:
    figures = evidence.figures(exact=exact)
    parts = list(sizes(figures))
    if effect := figures.get("predictions"):
        changed = f"{effect['changed']} of {count(effect['total'], 'top-1 prediction')} changed"
        parts.append(f"{changed}, KL divergence {scientific(effect['kl'])}")
    return "; ".join(parts)
