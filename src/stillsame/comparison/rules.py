"""Rounding or change: the one set of rules, for live runs and for traces. docs/verdicts.md gives reasons."""

from __future__ import annotations

import math
from dataclasses import replace

from stillsame.comparison import form
from stillsame.comparison.evidence import SIDES, Evidence, SideName
from stillsame.comparison.fault import Fault
from stillsame.comparison.noise import FEW_VALUES, FLOAT32_UNIT, ORDINARY_ROUNDINGS, ROUNDING_SLACK, allowance
from stillsame.comparison.result import Result
from stillsame.core.values import output_name, unit_roundoff
from stillsame.report.prose import sizes
from stillsame.wording import count, listing, scientific

# Outputs that share not one digit cannot vouch for a model, whatever the reason.
_MEANINGLESS = 0.5
# With fewer than two digits left, rounding that the other side avoids is a fault.
_HARMFUL = 1e-2
# A fused kernel rounds many times where the emulation rounds once.
_EMULATION_SLACK = 4 * ROUNDING_SLACK


def judge(evidence: Evidence, tolerance: float | None) -> Result:
    """The form of the outputs comes first, then their numbers."""
    structure, notes = form.structure(evidence)
    dtype = form.dtype(evidence, cast=evidence.is_cast or tolerance is not None)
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
        return Result("identical")
    path = max(evidence.gaps, key=lambda p: evidence.gaps[p].relative)
    gap = evidence.gaps[path].relative
    if tolerance is not None and gap <= tolerance:
        within = f"within the tolerance of {tolerance:g}: {_in_words(evidence, exact=False)}"
        result = evidence.self_disagreement() or Result("rounding", within)
    else:
        result = _rounding_or_change(evidence)
    if tolerance is not None and gap > tolerance and not result.findings:
        figures = {**evidence.figures(), "output": output_name(path), "gap": gap, "tolerance": tolerance}
        result = Result.of([Fault("tolerance", None, evidence=figures)], evidence.labels, result.notes)
    if tolerance is not None or evidence.is_cast or evidence.quantised:
        _rank_layers(evidence, result)
    return result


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
    result.notes.insert(
        0,
        "Part of a model does not run in float64, so the gap was held against the model's own rounding."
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
        if _largest_gap(evidence) > (_MEANINGLESS if narrow else _HARMFUL):
            return evidence.located_change()
        size = f"{_in_words(evidence)}{evidence.start_of_gap() or ''}"
        return Result("inconclusive", f"{size}; rounding could not be measured, as {why}")
    if evidence.exceeds_own_rounding():
        if evidence.fused_paths_explain():
            return _blame(evidence)
        return replace(evidence.located_change(), notes=[f"Cancellation was not excluded, as {why}."])
    if narrow:
        reason = f"{_in_words(evidence)}; 16-bit rounding can hide a real change, and {why}"
        return Result("inconclusive", f"{reason}. Use one dtype on both sides, or give a tolerance")
    if start := evidence.start_of_gap():
        reason = f"{_in_words(evidence)}{start}; cancellation could not be excluded there, as {why}"
        return Result("inconclusive", reason)
    return Result("rounding", notes=[f"The gap was held against the model's own rounding alone, as {why}."])


def rounding_is_known(evidence: Evidence) -> bool:
    """A float64 model's distance from itself says nothing of the other side's rounding."""
    measured = [side for side in SIDES if not evidence.float64_run(side).refusal]
    return len(measured) == 2 or any(evidence.unit(side) >= FLOAT32_UNIT for side in measured)


def _arithmetic(evidence: Evidence) -> Result:
    """The formulas agree. One side may still compute them worse than its precision demands."""
    largest = _largest_gap(evidence)
    if any(gap.distance == math.inf and gap.size for gap in evidence.gaps.values()):
        return _blame(evidence, overflow=True)
    if _is_plain_rounding(evidence):
        return Result("rounding")
    if _one_side_casts(evidence) and evidence.casts_explain():
        return _blame(evidence)
    if _is_ordinary(evidence) and not _is_lopsided(evidence):
        return Result("rounding")
    if evidence.flipped_choice():
        note = "Rounding flips a near-tie in an argmax, top-k or router; in float64 the models agree."
        return Result("rounding", notes=[f"{note} No layer is at fault."])
    emulated = evidence.emulated_rounding()
    if emulated is None and _is_ordinary(evidence):
        return Result("rounding")
    cancels = emulated is not None and _is_within(evidence, emulated)
    fused = evidence.fused_paths_explain()
    if not fused and emulated is not None and _one_side_loses_digits(evidence):
        return _blame(evidence, loses_digits=True)
    if cancels and largest < _MEANINGLESS:
        note = "Large terms cancel or add up, so rounding is larger than usual; in float64 the models agree."
        return Result("rounding", notes=[note])
    if fused:
        return _blame(evidence)
    return Result(
        "inconclusive",
        f"the models agree in float64, yet their relative gap of {scientific(largest)} is too large to put "
        "down to rounding; compare them in a wider dtype",
    )


def _largest_gap(evidence: Evidence) -> float:
    return max(gap.relative for gap in evidence.gaps.values())


def _is_ordinary(evidence: Evidence) -> bool:
    return _largest_gap(evidence) < min(ORDINARY_ROUNDINGS * max(map(evidence.unit, SIDES)), _MEANINGLESS)


def _is_plain_rounding(evidence: Evidence) -> bool:
    a, b = (evidence.float64_run(side).narrow_casts for side in SIDES)
    return a == b and _is_ordinary(evidence) and not _is_lopsided(evidence)


def _own_errors(evidence: Evidence, path: str) -> list[float]:
    """Each side's distance from its float64 run, the smaller first."""
    return sorted(evidence.rounding(side).get(path, evidence.gaps[path]).distance for side in SIDES)


def _is_lopsided(evidence: Evidence) -> bool:
    """The gap is far more than the better side's own rounding. Between two dtypes that is expected."""
    return not evidence.is_cast and any(
        gap.distance > ROUNDING_SLACK * (_own_errors(evidence, path)[0] + FLOAT32_UNIT * gap.scale)
        for path, gap in evidence.gaps.items()
        if gap
    )


def _one_side_loses_digits(evidence: Evidence) -> bool:
    """In one dtype, one side keeps digits that matter and the other loses them."""
    for path, gap in evidence.gaps.items() if not evidence.is_cast else ():
        if gap.relative > _HARMFUL:
            better, worse = _own_errors(evidence, path)
            slack = ROUNDING_SLACK * (1 if gap.size >= FEW_VALUES else ROUNDING_SLACK)
            unit = unit_roundoff(evidence.outputs["a"][path].dtype or "float32")
            if worse > slack * max(better, unit * gap.scale / 2):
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
    return max((gap.relative for gap in evidence.rounding(side).values()), default=0.0)


def _blame(evidence: Evidence, *, overflow: bool = False, loses_digits: bool = False) -> Result:
    worse = max(reversed(SIDES), key=lambda side: _largest_rounding(evidence, side))
    casts = sorted(evidence.float64_run(worse).narrow_casts)
    facts = {"narrow_casts": casts, "overflow": overflow, "loses_digits": loses_digits}
    return evidence.blamed(Fault("arithmetic", None, side=worse, evidence=facts))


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
