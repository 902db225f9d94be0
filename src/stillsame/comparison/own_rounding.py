"""What one side's rounding does, measured on that side alone. `compare` asks when needed, `record` ahead."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from stillsame.comparison.noise import HARMFUL, ORDINARY_ROUNDINGS
from stillsame.comparison.side import Side
from stillsame.core.padding import Padding
from stillsame.core.parts import could_hide, worst_slice
from stillsame.core.run import Failure, Run
from stillsame.core.runner import Plan
from stillsame.core.values import Array, Leaf, unit_roundoff


@dataclass(frozen=True)
class Flip:
    """An argmax, top-k or comparison comes out otherwise in float64."""

    margin: float | None
    """The relative error of the operands that flipped it. None if that could not be tested."""
    left: dict[str, float] = field(default_factory=dict)
    """By output: the side's relative gap from a float64 run that makes the same choices as it does."""


def trusted(exact: Run, side: Side) -> Run:
    """The float64 run, or a failed one if native code has derailed it: as noise it would excuse anything."""
    unseen = exact.arithmetic.partly_native or any(island.by_address for island in exact.arithmetic.islands)
    if exact.failure or not unseen:
        return exact
    native = side.native.outputs
    floats = [(x, exact.outputs.get(p)) for p, x in native.items() if isinstance(x, Array) and x.inexact]
    dtypes = (
        side.runner.info.dtype or "float32",
        *exact.arithmetic.narrow_casts,
        *(x.dtype for x, _ in floats),
    )
    most = min(max(HARMFUL, ORDINARY_ROUNDINGS * max(map(unit_roundoff, dtypes))), 0.5)
    # An overflow that only the native run has is its own finding.
    sizes = (
        side.padding.gap(x, y).relative for x, y in floats if y is not None and np.isfinite(x.data).all()
    )
    if all(size <= most for size in sizes):
        return exact
    return replace(
        exact,
        failure=Failure(
            "part of it is native code, which gives different results there", None, None, None, []
        ),
    )


def flip_in(side: Side, float64: Plan, exact: Run) -> Flip | None:
    if not exact.arithmetic.choices:
        return None
    plain = side.run(Plan("plain", keep_choices=True))
    if plain.failure or plain.arithmetic.choices == exact.arithmetic.choices:
        return None
    if not plain.arithmetic.kept_choices:
        return Flip(None)
    pinned = side.run(replace(float64, pinned=plain.arithmetic.kept_choices))
    if pinned.failure or pinned.outputs.keys() != side.native.outputs.keys():
        return Flip(None)
    left = {
        path: error_of(leaf, pinned.outputs[path], side.padding) for path, leaf in side.native.outputs.items()
    }
    return Flip(pinned.arithmetic.margin, left)


def error_of(native: Leaf, exact: Leaf, padding: Padding) -> float:
    """The relative gap, or that of the worst row or channel if it is harmful. Other labels count as 1."""
    gap = padding.gap(native, exact)
    if not (isinstance(native, Array) and native.inexact):
        return float(bool(gap))
    local = (
        worst_slice(native, exact, padding.keep(native)) if could_hide(native, gap.distance, HARMFUL) else 0.0
    )
    return max(gap.relative, local if local > HARMFUL else 0.0)
