"""How far apart two sketched tensors are, and how far rounding lets them be."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from stillsame.comparison.noise import (
    FLOAT32_UNIT,
    FLOAT64_NOISE,
    ORDINARY_ROUNDINGS,
    ROUNDING_SLACK,
    UNMEASURED_ROUNDINGS,
    allowance,
)
from stillsame.core.gap import Gap
from stillsame.core.values import unit_roundoff
from stillsame.traces.diff.pair import Pair
from stillsame.traces.model import OWN_LAYOUT, Reading, Value

Layouts = Literal["equal", "by-shape", "any"]
"""Which orders of the axes count as one tensor: none, those that the shapes show, or also hidden ones."""

# What adding the same numbers in another order does to a projection.
SUMMING_NOISE = 3e-14
# Constants are a few of the numbers that a native run rounds, so they explain about as much as it does.
_CONSTANTS_SLACK = 2


@dataclass(frozen=True)
class Apart:
    """L2 distances between two tensors."""

    native: float
    float64: float | None = None
    rounding: tuple[float | None, float | None] = (None, None)
    """Of each from itself in float64."""
    scale: float = 1.0
    magnitude: float = 0.0
    """Like `scale`, but with fill values."""
    size: int = 0
    inexact: bool = False
    identical: bool = False
    readings: tuple[Reading, ...] = ()
    """The two that were compared."""

    def relative(self, distance: float) -> float:
        return distance / self.scale if self.scale else distance

    def as_gap(self, distance: float) -> Gap:
        """A checksum can tell two tensors apart where their sketches do not."""
        return Gap(0.0 if self.identical else max(distance, math.ulp(0)), self.scale, self.size)


def comparable(a: Value, b: Value, layouts: Layouts) -> bool:
    return a.shape == b.shape if layouts == "equal" else a.lengths == b.lengths


def apart(a: Value, b: Value, layouts: Layouts) -> Apart:
    if not comparable(a, b, layouts):
        return Apart(math.inf)
    # Two traces may have laid the mask on different axes of the very same values.
    equal = a.checksum == b.checksum and a.sketch.row.tobytes() == b.sketch.row.tobytes()
    masked = a.main_reading.masked and b.main_reading.masked and not equal
    others = layouts == "any" or a.shape != b.shape
    options = [
        (x, y)
        for x in a.readings
        for y in b.readings
        if x.masked == y.masked == masked
        and (x.layout == y.layout == OWN_LAYOUT or (others and OWN_LAYOUT in (x.layout, y.layout)))
    ]
    x, y = min(options, key=lambda both: both[0].native.distance(both[1].native))
    native, magnitude = x.native.distance(y.native), max(x.native.magnitude, y.native.magnitude)
    same_bits = masked or a.checksum == b.checksum or a.inexact != b.inexact
    return Apart(
        native,
        x.float64.distance(y.float64) if x.float64 and y.float64 else None,
        (_rounding(x), _rounding(y)),
        max(x.native.norm, y.native.norm) or magnitude,
        magnitude,
        a.size,
        a.inexact or b.inexact,
        identical=same_bits and native <= SUMMING_NOISE * magnitude,
        readings=(x, y),
    )


def _rounding(reading: Reading) -> float | None:
    if reading.float64 is None:
        return None
    distance = reading.native.distance(reading.float64)
    return distance if math.isfinite(distance) else 0.0  # an overflow excuses nothing


@dataclass(frozen=True)
class SketchBudget:
    wide: bool
    """It measures the float64 runs."""
    slacks: tuple[float, float]
    """How many times its own rounding each side may add."""
    floor: float
    unit: float
    layouts: Layouts
    ceiling: float = math.inf
    """No relative gap above this is excused."""

    def distance(self, gap: Apart) -> float:
        return gap.float64 if self.wide and gap.float64 is not None else gap.native

    def exceeded(self, gap: Apart) -> bool:
        distance, noise = self.distance(gap), SUMMING_NOISE * gap.magnitude
        if not gap.inexact:
            # Huge integers can differ by less than a projection shows; the checksum has seen that.
            return not gap.identical and (distance > noise or gap.native <= noise)
        if self.wide and gap.float64 is None:  # the float64 run went another way
            return distance > ORDINARY_ROUNDINGS * self.unit * gap.scale
        allowed = sum(slack * (own or 0.0) for slack, own in zip(self.slacks, gap.rounding, strict=True))
        return (
            distance
            > min(allowance(allowed, gap.as_gap(distance), self.floor), self.ceiling * gap.scale) + noise
        )


def _noise(pair: Pair, wide: bool, slacks: list[float], floor: float) -> SketchBudget:
    unit = max(side.unit for side in pair.sides)
    return SketchBudget(wide, (slacks[0], slacks[1]), floor, unit, "any" if pair.ported else "by-shape")


def same_formula(pair: Pair) -> SketchBudget:
    """What is left in float64 of two ways to write one formula."""
    slacks = [ROUNDING_SLACK * unit_roundoff("float64") / side.unit for side in pair.sides]
    return _noise(pair, True, slacks, FLOAT64_NOISE)


def rounded_constants(pair: Pair) -> SketchBudget:
    """What is left in float64 if a side rounded constants to float32 in advance, as folding does."""
    slack = ROUNDING_SLACK if any(side.batch.partly_native for side in pair.sides) else _CONSTANTS_SLACK
    slacks = [slack * min(1.0, FLOAT32_UNIT / side.unit) for side in pair.sides]
    return _noise(pair, True, slacks, _CONSTANTS_SLACK * FLOAT32_UNIT)


def own_rounding(pair: Pair, *, wide: bool, known: bool) -> SketchBudget:
    """A side that has no float64 run is taken to round as the other does, in its own dtype."""
    a, b = pair.sides
    slacks = [
        ROUNDING_SLACK * (1.0 if other.has_float64 else max(1.0, other.unit / side.unit))
        for side, other in ((a, b), (b, a))
    ]
    unit = max(a.unit, b.unit)
    return _noise(pair, wide, slacks, unit if known else UNMEASURED_ROUNDINGS * unit)


def better_rounding(pair: Pair, better: int) -> SketchBudget:
    """The rounding of one side alone."""
    slacks = [ROUNDING_SLACK * float(number == better) for number in (0, 1)]
    return _noise(pair, False, slacks, ROUNDING_SLACK * FLOAT32_UNIT)
