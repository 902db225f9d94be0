"""The angles of a rotary embedding are made from another base."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Slip
from stillsame.core.run import Operator
from stillsame.core.runner import Seen

USUAL_BASES = (1e4, 1e5, 5e5, 1e6)


def slips(region: Region) -> Iterator[Slip]:
    graph, there = region.graph, region.pool.operators
    for _, cosine in region.operators("cos"):
        if (ours := _base_behind(cosine, graph.operators)) is None:
            continue
        angles = cosine.parents[0]
        shown = (_base_behind(operator, there) for operator in there if operator.key.name.lower() == "cos")
        # A side that keeps its cosines in a table shows no angles.
        for theirs in dict.fromkeys(filter(None, shown)) or USUAL_BASES:
            if theirs != ours:
                edits = region.new_result(angles, partial(_rebased, math.log(theirs) / math.log(ours)))
                yield Slip(*in_words(ours, theirs), angles, edits, evidence={"ours": ours, "theirs": theirs})


def in_words(ours: float, theirs: float) -> tuple[str, str, str]:
    a, b = (f"{_rounded(base):,.0f}" for base in (ours, theirs))
    return (
        "rotary-base",
        f"the base of the rotary embedding is {a} in {{ours}} and {b} in {{theirs}}",
        f"Set the base (rope_theta) to {a} in {{theirs}}.",
    )


def _rounded(base: float) -> float:
    return float(f"{base:.4g}")


def _base_behind(cosine: Operator, operators: list[Operator]) -> float | None:
    """If its operand's last axis holds a position times the powers of one number."""
    angles = operators[cosine.parents[0]].value if cosine.parents else None
    if angles is None or angles.data.ndim < 2 or not angles.data.size:
        return None
    rows = angles.data.reshape(-1, angles.data.shape[-1])
    powers = np.unique(rows[rows.max(-1).argmax()].astype(np.float64))
    if len(powers) < 2 or not powers[0] > 0:
        return None
    steps = np.diff(np.log(powers))
    base = _rounded(float(np.exp(steps.mean() * len(powers))))
    return base if np.allclose(steps, steps.mean(), rtol=1e-3) and 2 <= base < math.inf else None


def _rebased(exponent: float, seen: Seen) -> Values:
    positions = seen.value.max(-1, keepdims=True)
    frequencies = seen.value / np.where(positions > 0, positions, 1)
    return np.asarray(positions * frequencies**exponent, dtype=seen.value.dtype)
