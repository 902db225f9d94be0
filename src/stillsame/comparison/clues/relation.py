"""How one array is made of another, as words and as data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.core.fits import Floats
from stillsame.wording import listing

# A relation must take away all but this share of the gap, which needs no estimate of the rounding.
MOST_LEFT = 0.01
_MOST_STRETCHES = 4


@dataclass(frozen=True, eq=False)
class Relation:
    how: str
    words: str
    """Completes "the result in {b} ...". `{a}` and `{b}` stand for the sides."""
    advice: str
    facts: dict[str, Any] = field(default_factory=dict)
    offsets: Floats | None = None
    """If there is one for each channel, and nothing else."""
    reorder: Callable[[NDArray[Any]], NDArray[Any]] | None = None
    """If the values only moved: moves those of another array in the same way."""


@dataclass(frozen=True)
class Pair:
    """Two arrays of one shape. Padding, NaN and mask fills do not count, and are zero here."""

    x: Floats
    y: Floats
    counts: NDArray[np.bool_]

    def fits(self, made: Floats, share: float = MOST_LEFT) -> bool:
        """By squares and by plain sums, so that a few huge values neither make nor hide a fit."""
        left, gap = (np.abs(self.y - values)[self.counts] for values in (made, self.x))
        mends = left.sum() <= share * gap.sum() and left.dot(left) <= share**2 * gap.dot(gap)
        return bool(mends and is_slight(left, self.y[self.counts]))

    def part(self, places: NDArray[np.intp], axis: int) -> Pair:
        return Pair(self.x.take(places, axis), self.y.take(places, axis), self.counts.take(places, axis))


def is_slight(left: Floats, values: Floats) -> bool:
    """Beside the values' own spread. Beside a huge gap, anything is."""
    spread = np.abs(values - values.mean()).sum() if values.size else 0
    return bool(left.sum() <= MOST_LEFT * spread + 1e-12 * np.abs(values).sum())


def index_name(axis: int, ndim: int) -> str:
    """What the indices of an axis are, as a rule."""
    if ndim == 1:
        return "element"
    if axis == 0:
        return "row"
    return "channel" if axis == (1 if ndim > 3 else ndim - 1) else "position"


def stretches(places: NDArray[np.intp]) -> str:
    """As in '0 to 7 and 12'."""
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    texts = (f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return listing(texts, limit=_MOST_STRETCHES)
