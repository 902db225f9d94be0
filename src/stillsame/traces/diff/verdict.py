"""Rounding or change, by the tests of docs/verdicts.md, as far as two traces allow them."""

from __future__ import annotations

import math
from dataclasses import replace

from stillsame.comparison.fault import Fault
from stillsame.comparison.measurements import FLOAT32_UNIT
from stillsame.comparison.result import Result
from stillsame.core.values import unit_roundoff
from stillsame.report import Finding
from stillsame.traces.diff import gaps
from stillsame.traces.diff.arithmetic import judge_arithmetic
from stillsame.traces.diff.blame import findings_for, is_explained
from stillsame.traces.diff.exhibit import exhibit_of
from stillsame.traces.diff.gaps import NoiseBudget
from stillsame.traces.diff.locate import Divergence, divergences
from stillsame.traces.diff.outputs import Outputs, paired_outputs
from stillsame.traces.diff.pair import Pair
from stillsame.wording import listing, scientific

# With no rounding measured, a gap needs to be this large to speak for itself: a digit or two are left.
_GROSS = {False: 0.01, True: 0.5}


def judge(pair: Pair, tolerance: float | None) -> Result:
    outputs = paired_outputs(pair, cast=pair.a.dtype != pair.b.dtype or tolerance is not None)
    result = _numbers(outputs, tolerance)
    if any(finding.kind == "output-dtype" for finding in outputs.findings):  # it also rounds more
        result.findings = [finding for finding in result.findings if finding.kind != "precision-cast"]
    findings, notes = [*outputs.findings, *result.findings], [*result.notes, *outputs.notes]
    if outputs.unjudged:
        return Result("inconclusive", outputs.unjudged, findings, notes)
    if findings and result.status != "inconclusive":
        return Result("differs", None, findings, notes)
    return Result(result.status, result.reason, findings, notes)


def _numbers(outputs: Outputs, tolerance: float | None) -> Result:
    pair = outputs.pair
    if not outputs.unequal:
        return Result("identical")
    if unsteady := [side.name for side in pair.sides if not side.batch.repeatable]:
        why = (
            f"the model of {listing(unsteady)} gave two results under one seed; stillsame check finds out why"
        )
        return Result("inconclusive", why)
    largest = max(gap.relative(gap.native) for gap in outputs.gaps.values())
    if tolerance is not None and largest <= tolerance:
        return Result("rounding", f"within the tolerance of {tolerance:g}: {outputs.in_words()}")
    result = _in_float64(outputs) if all(side.has_float64 for side in pair.sides) else _natively(outputs)
    if tolerance is not None and not result.findings:
        evidence = {**outputs.evidence(), "gap": largest, "tolerance": tolerance}
        return Result("differs", findings=[outputs.finding(Fault("tolerance", None, evidence=evidence))])
    if result.status == "rounding":
        result.reason = outputs.in_words()
    return result


def _exceeded(outputs: Outputs, noise: NoiseBudget) -> bool:
    return any(map(noise.exceeded, outputs.unequal.values()))


def _in_float64(outputs: Outputs) -> Result:
    pair = outputs.pair
    formula, constants = gaps.same_formula(pair), gaps.rounded_constants(pair)
    if not _exceeded(outputs, formula):
        return judge_arithmetic(outputs)
    partly = any(side.batch.partly_native for side in pair.sides)
    narrowest = max((side.dtype for side in pair.sides), key=unit_roundoff)
    if unit_roundoff(narrowest) > FLOAT32_UNIT and (partly or pair.a.dtype != pair.b.dtype):
        if _exceeded(outputs, constants):
            why = (
                "part of a model does not run in float64"
                if partly
                else f"one model is {pair.a.dtype} and the other {pair.b.dtype}"
            )
            return _by_own_rounding(outputs, gaps.own_rounding(pair, wide=True), why)
    elif _exceeded(outputs, constants):
        return _differs(outputs, _located(outputs, constants) or _located(outputs, formula))
    # A change can fade to the size of rounding on its way out, and still be plain at its own layer.
    if found := _located(outputs, constants):
        return _differs(outputs, found)
    if (
        not partly
        and (found := _located(outputs, formula))
        and is_explained(pair, found[0], by_weights=False)
    ):
        return _differs(outputs, found[:1])
    result = judge_arithmetic(outputs)
    result.notes.append(
        "Part of a model does not run in float64, so the gap was held against the models' own rounding."
        if partly
        else "The gap left in float64 is of the size that constants rounded in advance explain."
    )
    return result


def _natively(outputs: Outputs) -> Result:
    pair = outputs.pair
    lacking = [side for side in pair.sides if not side.has_float64]
    error = lacking[0].batch.no_float64 or "its outputs have another form there"
    why = f"the model of {listing(side.name for side in lacking)} does not run in float64 ({error})"
    noise = gaps.own_rounding(pair)
    if gaps.rounding_is_known(pair):
        return _by_own_rounding(outputs, noise, why)
    found = _located(outputs, noise)
    limit = _GROSS[noise.unit > FLOAT32_UNIT]
    gross = any(gap.native > limit * gap.magnitude for gap in outputs.unequal.values())
    if gross or (found and is_explained(pair, found[0])):
        return _differs(outputs, found)
    return Result(
        "inconclusive", f"{outputs.in_words()}{_from(found)}; rounding could not be measured, as {why}"
    )


def _by_own_rounding(outputs: Outputs, noise: NoiseBudget, why: str) -> Result:
    found = _located(outputs, noise)
    if found and is_explained(outputs.pair, found[0]):
        return _differs(outputs, found)
    if _exceeded(outputs, noise):
        return replace(_differs(outputs, found), notes=[f"Cancellation was not excluded, as {why}."])
    if noise.unit > FLOAT32_UNIT:
        reason = f"{outputs.in_words()}; 16-bit rounding can hide a real change, and {why}"
        return Result("inconclusive", f"{reason}. Record both in one dtype, or give a tolerance")
    if found:
        reason = f"{outputs.in_words()}{_from(found)}; cancellation could not be excluded there, as {why}"
        return Result("inconclusive", reason)
    return Result("rounding", notes=[f"The gap was held against the model's own rounding alone, as {why}."])


def _from(found: list[Divergence]) -> str:
    if not found:
        return ""
    return f"; it starts as {scientific(found[0].link.size)} at {found[0].ours.key.path or 'the top level'}"


def _located(outputs: Outputs, noise: NoiseBudget) -> list[Divergence]:
    pair = outputs.pair
    if len({len(side.batch.layers) > 1 for side in pair.sides}) > 1:
        return []
    other_shapes = any(math.isinf(gap.native) and not gap.size for gap in outputs.gaps.values())
    return divergences(pair, replace(noise, layouts="equal") if other_shapes and not pair.ported else noise)


def _differs(outputs: Outputs, found: list[Divergence]) -> Result:
    findings = findings_for(outputs.pair, found) or [_unplaced(outputs)]
    evidence = {**outputs.evidence(), **findings[0].evidence}
    findings[0] = replace(findings[0], evidence=evidence, exhibit=exhibit_of(outputs.pair, findings[0].where))
    return Result("differs", findings=findings)


def _unplaced(outputs: Outputs) -> Finding:
    pair = outputs.pair
    finding = outputs.finding(Fault("remainder", None))
    for path, gap in outputs.unequal.items():
        x, y = pair.a.batch.outputs[path], pair.b.batch.outputs[outputs.paths[path]]
        if not gap.size and math.isinf(gap.native):
            message = f"{path or 'the output'} is {x} in {pair.a.name} and {y} in {pair.b.name}"
            return replace(finding, message=message, fix="Make both return the same.")
    if bare := [side.name for side in pair.sides if len(side.batch.layers) == 1]:
        message = f"the outputs differ by more than rounding, and {listing(bare)} holds no layers to look in"
        finding = replace(finding, message=message)
    return replace(finding, fix="Run compare on the two models: it can look inside them.")
