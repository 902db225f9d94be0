"""The traces agree in float64. One side may still compute worse than its precision demands."""

from __future__ import annotations

import math
from dataclasses import replace

from stillsame.comparison.fault import Fault
from stillsame.comparison.measurements import FLOAT32_UNIT, ROUNDING_SLACK
from stillsame.comparison.result import Result
from stillsame.traces.diff.gaps import ORDINARY_ROUNDINGS, Apart, apart, better_rounding
from stillsame.traces.diff.locate import divergences
from stillsame.traces.diff.outputs import Outputs
from stillsame.traces.model import Value
from stillsame.wording import scientific

# Outputs that share not one digit cannot vouch for a model, whatever the reason.
_MEANINGLESS = 0.5
_HARMFUL = 1e-2
_EMULATION_SLACK = 4 * ROUNDING_SLACK


def judge_arithmetic(outputs: Outputs) -> Result:
    return Result.worst(_one_output(outputs, path, gap) for path, gap in outputs.unequal.items())


def _one_output(outputs: Outputs, path: str, gap: Apart) -> Result:
    pair, size = outputs.pair, gap.relative(gap.native)
    paths = path, outputs.paths[path]
    if not gap.inexact:
        note = "Rounding flips a near-tie in an argmax, top-k or router; in float64 the models agree."
        return Result("rounding", notes=[note])
    if math.isinf(size):
        made = [side.batch.outputs[p] for side, p in zip(pair.sides, paths, strict=True)]
        counts = [leaf.sketch.non_finite if isinstance(leaf, Value) else 0 for leaf in made]
        return _blamed(outputs, counts.index(max(counts)), overflow=True)
    worse = int((gap.rounding[1] or 0) >= (gap.rounding[0] or 0))
    side, other = pair.sides[worse], pair.sides[1 - worse]
    lopsided = better_rounding(pair, 1 - worse).exceeded(replace(gap, native=gap.rounding[worse] or 0))
    emulated = side.batch.emulated_rounding.get(paths[worse], 0.0)
    if not lopsided or pair.a.dtype != pair.b.dtype:
        if size < _MEANINGLESS:
            return Result("rounding")
    elif set(side.batch.narrow_casts) - set(other.batch.narrow_casts):
        return _blamed(outputs, worse)
    elif size <= ORDINARY_ROUNDINGS * FLOAT32_UNIT:
        return Result("rounding")
    elif _plain_run_agrees(outputs, worse, paths):
        return _blamed(outputs, worse)
    elif gap.native <= _EMULATION_SLACK * side.unit / FLOAT32_UNIT * emulated:
        if size > _HARMFUL:
            return _blamed(outputs, worse, loses_digits=True)
        note = "Large terms cancel or add up, so rounding is larger than usual; in float64 the models agree."
        return Result("rounding", notes=[note])
    return Result(
        "inconclusive",
        f"the models agree in float64, yet their relative gap of {scientific(size)} is too large to put "
        "down to rounding; a flipped near-tie or a faulty kernel can do that, and compare tells which",
    )


def _plain_run_agrees(outputs: Outputs, worse: int, paths: tuple[str, str]) -> bool:
    """The run that recorded the layers had fused and compiled paths off."""
    pair = outputs.pair
    made = [side.batch.outputs[path] for side, path in zip(pair.sides, paths, strict=True)]
    made[worse] = pair.sides[worse].batch.layers[0].outputs.get(paths[worse], made[worse])
    x, y = made
    noise = better_rounding(pair, 1 - worse)
    return isinstance(x, Value) and isinstance(y, Value) and not noise.exceeded(apart(x, y, "any"))


def _blamed(outputs: Outputs, worse: int, *, overflow: bool = False, loses_digits: bool = False) -> Result:
    pair = outputs.pair
    casts = list(pair.sides[worse].batch.narrow_casts)
    evidence = {**outputs.evidence(), "narrow_casts": casts, "graph": None}
    evidence.update(overflow=overflow, loses_digits=loses_digits)
    where, source = None, None
    if found := divergences(pair, better_rounding(pair, 1 - worse)):
        layer = found[0].ours
        where, source, evidence["layer_type"] = layer.key.path, layer.source, layer.layer_type
    # The runs that undo the other causes are in the traces. None takes out a cast and nothing else.
    fault = Fault("arithmetic", where, evidence=evidence, confirmed=overflow or not casts)
    fault.side = "b" if worse else "a"
    finding = replace(outputs.finding(fault), source=source)
    if casts and not overflow:
        finding.evidence["proof"] = "in float64, which takes out the cast and all other rounding, they agree"
    return Result("differs", findings=[finding])
