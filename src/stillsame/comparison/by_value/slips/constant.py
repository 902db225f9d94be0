"""One side multiplies by a constant, or adds one, and the other does not."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Slip
from stillsame.comparison.by_value.slips.fitting import fitted, with_scalar
from stillsame.comparison.clues.scales import line_in_words
from stillsame.core.fits import line, shortest
from stillsame.core.run import Operand, Operator

_PROPORTIONAL = 1 - 1e-8
_FIX = "Apply the same constant on both sides."


def slips(region: Region) -> Iterator[Slip]:
    graph = region.graph
    for index in region.last_agreed:  # the other side goes on to scale what both agree on
        for near in region.counterparts(index):
            if near.likeness > _PROPORTIONAL and near.index not in graph.matched_there:
                yield from _affine(region, index, region.pool.arranged(near, graph.values(index).shape))
                break
    if region.rejoin is not None:
        yield from _affine(region, *region.rejoin)
    for index, operator in region.operators("mul", "div", "attention"):  # a scale that a fused kernel hides
        name, ours = _scale_of(operator)
        if ours not in (None, 0, 1):
            for theirs in dict.fromkeys(filter(None, (fitted(region, index, name, ours, 1.05 * ours), 1.0))):
                verb = "divides" if "div" in operator.key.name else "scales"
                message = f"{{ours}} {verb} by {ours:.6g} here, and {{theirs}} by {theirs:.6g}"
                edits = with_scalar(region, index, name, theirs)
                yield Slip(
                    "constant-factor", message, _FIX, index, edits, evidence={"ours": ours, "theirs": theirs}
                )


def _scale_of(operator: Operator) -> tuple[str, float]:
    query = operator.arguments.get("query")
    if isinstance(query, Operand):
        return "scale", operator.arguments.get("scale") or query.shape[-1] ** -0.5
    other = operator.arguments.get("other")
    return "other", float(other) if isinstance(other, int | float) else 0.0


def _affine(region: Region, index: int, theirs: Values) -> Iterator[Slip]:
    x, y = (np.asarray(side, dtype=np.float64).ravel() for side in (region.graph.values(index), theirs))
    if x.size < 4 or not (np.isfinite(x).all() and np.isfinite(y).all()) or not x.var():
        return
    factor, offset = (float(number.item()) for number in line(x, y, (0,)))
    error = 4 * float((y - factor * x - offset).std()) + 1e-12 * float(np.abs(y).max())
    if error > 0.01 * float(np.abs(y - x).std() + abs((y - x).mean())):
        return
    factor, offset = shortest(factor, error / float(x.std())), shortest(offset, error)
    own, *later = region.graph.operators[index:]
    goes_on = any(
        (op.key.path, op.occurrence) == (own.key.path, own.occurrence) and not op.view for op in later
    )
    step = f"at the {own.key.name} inside this layer, " if goes_on and own.key.path else ""
    yield Slip(
        "constant-factor" if factor != 1 else "constant-offset",
        f"{step}the result in {{theirs}} is {line_in_words(factor, offset, 'that of {ours}')}",
        _FIX,
        index,
        region.new_result(index, partial(lambda a, b, seen: a * seen.value + b, factor, offset)),
        evidence={"factor": factor, "offset": offset},
    )
