"""Finds casts that cost far more than their dtype's rounding, because the values are too small for it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stillsame.comparison.noise import HARMFUL
from stillsame.core.tensors import LazyTensor
from stillsame.report import Finding
from stillsame.weights.casts import least_step, may_be_cast, usual_error
from stillsame.weights.layouts import SIDES, and_more, finding
from stillsame.weights.matching import Matching
from stillsame.wording import count, scientific


class Cast(NamedTuple):
    key: str
    original: LazyTensor
    side: str
    """The one that holds it in `dtype`."""
    dtype: str
    gap: float | None = None
    """If it was measured."""


class Loss(NamedTuple):
    cast: Cast
    gap: float
    zeroed: int


def casts_in(found: Matching) -> Iterator[Cast]:
    """Under any name and in any layout, so that accepting those hides no loss."""
    pairs = [
        (pair.key, pair.a, pair.b, pair.difference.relative if pair.difference and not pair.layout else None)
        for pair in (*(pair for pair in found.named if pair.explained), *found.renamed, *found.swapped)
    ]
    for key, a, b, gap in pairs:
        if may_be_cast(a, b):
            b_is_narrow = least_step(b.dtype) > least_step(a.dtype)
            yield Cast(key, a, "b", b.dtype, gap) if b_is_narrow else Cast(key, b, "a", a.dtype, gap)
    for fusions, (fused, split) in zip(found.fused, SIDES, strict=True):
        for name, fusion in fusions.items():
            whole = fusion.whole
            parts = {key: part for key, part in fusion.tensors.items() if may_be_cast(part, whole)}
            narrow = [part for part in parts.values() if least_step(part.dtype) > least_step(whole.dtype)]
            if narrow:
                yield Cast(name, whole, split, narrow[0].dtype)
            else:
                yield from (Cast(key, part, fused, whole.dtype) for key, part in parts.items())


def losses_in(casts: Iterable[Cast], tolerance: float | None) -> list[Loss]:
    """The worst first. Values that underflow beside larger ones cost the tensor next to nothing."""
    losses = []
    for cast in casts:
        limit = max(HARMFUL, 2 * usual_error(cast.dtype), tolerance or 0.0)
        if (cast.gap is None or cast.gap > limit) and (loss := _measured(cast)).gap > limit:
            losses.append(loss)
    return sorted(losses, key=lambda loss: -loss.gap)


def _measured(cast: Cast) -> Loss:
    step, lost, squares, zeroed = least_step(cast.dtype), 0.0, 0.0, 0
    for block in cast.original.blocks():
        x = block[np.isfinite(block)].astype(np.float64)
        with np.errstate(over="ignore"):
            kept = np.where(np.abs(x) < 1, np.round(x / step) * step, x)
            lost, squares = lost + float((x - kept).dot(x - kept)), squares + float(x.dot(x))
        zeroed += int(np.count_nonzero(x) - np.count_nonzero(kept))
    return Loss(cast, math.sqrt(lost / (squares or 1)), zeroed)


def loss_findings(losses: list[Loss]) -> Iterator[Finding]:
    if not losses:
        return
    cast, gap, zeroed = losses[0]
    zeros = f", and {zeroed:,} of {count(cast.original.size, 'value')} became zero" if zeroed else ""
    yield finding(
        [loss.cast.key for loss in losses],
        kind="precision-loss",
        message=f"its values underflow in {cast.dtype} in {cast.side}: the cast costs a relative gap of "
        f"{scientific(gap)}, where rounding costs at most {scientific(usual_error(cast.dtype))}{zeros}"
        + and_more(losses),
        fix="Keep it in bfloat16 or float32, or scale it before the cast.",
        proof=f"every value is the nearest one in {cast.dtype}",
        gaps={loss.cast.key: loss.gap for loss in losses},
    )
