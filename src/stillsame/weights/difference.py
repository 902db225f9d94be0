"""Measures two tensors of one size against each other, in one pass over both."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from stillsame.core.tensors import LazyTensor, Values
from stillsame.weights.casts import may_be_cast, rounded_alike, within_cast

# Masks are filled with such values, which would swamp the norm.
_SMALLEST_FILL = 1e4
_SMALLEST_SQUARES = 1e-25


@dataclass
class Difference:
    """Over the places where both are finite, but for the counts of those that are not."""

    changed: int = 0
    """How many values are unequal."""
    beyond_cast: bool = False
    """Some differ by more than a cast between the two dtypes explains."""
    squares: float = 0.0
    squares_a: float = 0.0
    squares_b: float = 0.0
    non_finite: list[int] = field(default_factory=lambda: [0, 0])
    """By side: how many are NaN or infinite, unlike the other side's."""
    non_finite_in_both: int = 0
    same_extremes: bool = True
    """False proves that neither is a reordering of the other."""

    @property
    def relative(self) -> float:
        """The L2 distance over the larger L2 norm."""
        return math.sqrt(self.squares / (max(self.squares_a, self.squares_b) or 1))

    @property
    def agrees(self) -> bool:
        """They are equal, or a cast apart."""
        return not self.beyond_cast and not any(self.non_finite)


def difference(a: LazyTensor, b: LazyTensor) -> Difference:
    found, cast, ends = Difference(), may_be_cast(a, b), []
    with np.errstate(all="ignore"):
        for x, y in zip(a.blocks(), b.blocks(), strict=True):
            unequal = int(np.count_nonzero(x != y))
            own = [x.min(), x.max()]
            ends.append([*own, y.min(), y.max()] if unequal else own * 2)
            if not all(abs(end.item()) < _SMALLEST_FILL for end in ends[-1]):
                x, y, unequal = _ordinary(x, y, found)
            of_x = _squares(x)
            found.squares_a += of_x
            found.squares_b += _squares(y) if unequal else of_x
            if unequal:
                found.changed += unequal
                found.squares += _squares(_inexact(x) - _inexact(y))
                found.beyond_cast = found.beyond_cast or not (cast and within_cast(x, y, a.dtype, b.dtype))
        if ends:
            of_a, of_b = (np.array([side.min(), side.max()]) for side in np.hsplit(np.array(ends), 2))
            found.same_extremes = equal(of_a, of_b, a, b)
    return found


def equal(x: Values, y: Values, a: LazyTensor, b: LazyTensor) -> bool:
    """Of values from `a` and `b`, up to the cast between their dtypes."""
    x, y = rounded_alike(x, a, b), rounded_alike(y, a, b)
    return np.array_equal(x, y) or np.array_equal(x, y, equal_nan=True)


def _ordinary(x: Values, y: Values, found: Difference) -> tuple[Values, Values, int]:
    """Counts NaN and infinity, and leaves them out, with the fill values that are equal."""
    alike = (x == y) | (np.isnan(x) & np.isnan(y))
    finite = np.isfinite(x), np.isfinite(y)
    found.non_finite_in_both += int(np.count_nonzero(alike & ~finite[0]))
    for side in (0, 1):
        found.non_finite[side] += int(np.count_nonzero(~alike & ~finite[side]))
    keep = finite[0] & finite[1] & ~(alike & (np.abs(x) >= _SMALLEST_FILL))
    return x[keep], y[keep], int(np.count_nonzero(keep & ~alike))


def _inexact(values: Values) -> Values:
    return values if values.dtype.kind in "fc" else values.astype(np.float64)


def _squares(values: Values) -> float:
    values = _inexact(values)
    total = float(np.vdot(values, values).real)
    if _SMALLEST_SQUARES < total < math.inf:
        return total
    wide = np.abs(values).astype(np.float64)
    return float(wide.dot(wide))
