"""The twin: the reference with another side's weights and rounding. It says how much noise is due."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stillsame.comparison.noise import FLOAT32_UNIT, ROUNDING_SLACK
from stillsame.comparison.twin.observation import Rows
from stillsame.comparison.twin.reference import Outputs, Reference, dot, minus
from stillsame.comparison.twin.slips import Slip
from stillsame.comparison.twin.weighing import Weighing
from stillsame.core.capabilities.emulation import Rounding
from stillsame.core.precision import Format, precision_named
from stillsame.core.progress import announce
from stillsame.core.values import NARROW_DTYPES

NULL_TRIALS = 4
_FEW_ROWS = 256
# The twin rounds after each operator. Runtimes round as often, or less often where they fuse them.
_SLACK = 2
_COLUMN_SLACK = 8
_ROWS_FOR_COLUMNS = 16
# Shares of the twin's very errors, as found in the side's outputs.
_SAME_WEIGHTS = 0.85
_SAME_OPERANDS = 0.25


class Squares(NamedTuple):
    rows: NDArray[np.float64]
    columns: NDArray[np.float64]

    @classmethod
    def of(cls, values: Rows) -> Squares:
        return cls(*(np.einsum(f"ij,ij->{axis}", values, values).astype(np.float64) for axis in "ij"))

    @property
    def norm(self) -> float:
        return math.sqrt(self.rows.sum())


@dataclass(frozen=True)
class Sizes:
    """Relative L2 distances, in the output that is nearest to its limit or furthest past it."""

    output: str
    gap: float
    """From the reference."""
    residual: float
    """From the reference with the side's weights."""
    noise: float
    allowed: float
    excess: float
    """Over 1 if the whole, a row, a column or the weighed whole is further off than is allowed."""

    @property
    def healthy(self) -> bool:
        return self.excess <= 1


class _Held(NamedTuple):
    way: Rounding
    outputs: Outputs
    known: bool
    """Otherwise the rounding of the weights is noise too."""


class _Limits(NamedTuple):
    scale: float
    noise: float
    whole: float
    row: float
    columns: NDArray[np.float64]
    weighed: float


class Twin:
    def __init__(self, reference: Reference, precision: str, slip: Slip | None = None) -> None:
        self.reference, self.precision, self._slip = reference, precision_named(precision), slip
        self._exact = reference.run(None, slip) if slip else reference.exact

    # The side's weights

    @cached_property
    def _held(self) -> _Held:
        """Of the ways to round the weights, the one whose errors the side's outputs show, if any."""
        formats = self.precision.weights if self.reference.weights is None else ()
        if not formats:
            return _Held(Rounding(), self._exact, known=True)
        ways = [Rounding(held) for held in formats]
        if formats[0] in NARROW_DTYPES and any(site.family == "rope-base" for site in self.reference.sites):
            ways.append(Rounding(formats[0], tables=True))
        best, gain = _Held(Rounding(formats[-1]), self._exact, known=False), 0.0
        residual = self.reference.thinned(self.reference.observed, self._exact)
        weighings: list[Weighing] = []
        for way in ways:
            announce("rounding the weights as the other side may")
            outputs = self.reference.run(way, self._slip)
            effect = self.reference.thinned(outputs, self._exact)
            if not dot(effect, effect):
                if way is ways[0]:  # they are stored in this type already
                    best = _Held(way, self._exact, known=True)
                continue
            if not weighings:  # or the few rows and directions that any error moves most would decide
                weighings = self._weighings_for([effect])
                residual = _weighed(weighings, residual)
            effect = _weighed(weighings, effect)
            size, along = dot(effect, effect), dot(effect, residual)
            if 2 * along - size > gain:
                best, gain = _Held(way, outputs, along >= _SAME_WEIGHTS * size), 2 * along - size
        return best

    def _scaled(self, outputs: Outputs, less: Outputs) -> Outputs:
        """A difference in which no few rows outweigh the rest."""
        return [x * w for x, w in zip(self.reference.thinned(outputs, less), self._row_scales, strict=True)]

    @cached_property
    def _row_scales(self) -> Outputs:
        residual = self.reference.thinned(self.reference.observed, self._exact)
        squares = (np.square(values).mean(1, keepdims=True) for values in residual)
        return [(np.where(own.any(), own + own.mean(), 1) ** -0.5).astype(np.float32) for own in squares]

    @property
    def base(self) -> Outputs:
        """What the side would give with no rounding of its activations, as far as that is known."""
        return self._held.outputs if self._held.known else self._exact

    # The side's activations

    def _operands(self) -> Format | None:
        """The coarsest way, unless the side is within a finer one or shows its very errors."""
        *finer, coarsest = self.precision.operands or (None,)
        residual = self._scaled(self.reference.observed, self._held.outputs) if finer else []
        for held in finer:
            outputs = self.reference.run(replace(self._held.way, operands=held), self._slip)
            errors = self._scaled(outputs, self._held.outputs)
            size = dot(errors, errors)
            if dot(errors, residual) > _SAME_OPERANDS * size or dot(residual, residual) < 2 * size:
                return held
        return coarsest

    @cached_property
    def _trials(self) -> list[tuple[list[Squares], Outputs]]:
        """The first rounds as the side would, and so has its bias. The others shift the grid."""
        rounding = replace(self._held.way, operands=self._operands(), results=self.precision.results)
        total = NULL_TRIALS + (1 if max(map(len, self._exact)) >= _FEW_ROWS else 3)
        trials = []
        for trial in range(total):
            announce("measuring the noise that is due", trial, total)
            shifted = replace(
                rounding,
                trial=trial + (self.precision.results == "float32"),
                weights_trial=0 if self._held.known else trial,
            )
            outputs = self.reference.run(shifted, self._slip)
            squares = list(map(Squares.of, minus(outputs, self.base)))
            trials.append((squares, self.reference.thinned(outputs, self.base)))
        return trials

    @cached_property
    def _weighings(self) -> list[Weighing]:
        """From other trials than the nulls, which would otherwise look smaller than fresh noise."""
        return self._weighings_for([noise for _, noise in self._trials[NULL_TRIALS:]])

    def _weighings_for(self, samples: list[Outputs]) -> list[Weighing]:
        return [
            Weighing([sample[number] for sample in samples], damps=same_columns)
            for number, same_columns in enumerate(self.reference.same_columns)
        ]

    def weighed(self, thinned: Outputs) -> Outputs:
        return _weighed(self._weighings, thinned)

    @cached_property
    def nulls(self) -> list[Outputs]:
        """The noise of healthy sides, thinned and weighed."""
        return [self.weighed(noise) for _, noise in self._trials[:NULL_TRIALS]]

    # The side against them

    @cached_property
    def sizes(self) -> Sizes:
        return self.sizes_of(self.reference.observed)

    def sizes_of(self, observed: Outputs) -> Sizes:
        weighed = self.weighed(self.reference.thinned(observed, self.base))
        each = (self._sizes(number, values, weighed[number]) for number, values in enumerate(observed))
        return max(each, key=lambda sizes: sizes.excess)

    @property
    def resolution(self) -> float:
        return max(limits.whole / limits.scale for limits in self._limits)

    @cached_property
    def _limits(self) -> list[_Limits]:
        return [self._limits_of(number) for number in range(len(self._exact))]

    def _limits_of(self, number: int) -> _Limits:
        own = Squares.of(self._exact[number])
        rows = np.array([squares[number].rows for squares, _ in self._trials])
        columns = np.mean([squares[number].columns for squares, _ in self._trials], axis=0)
        noise = math.sqrt(rows.sum(1).mean())
        nulls = [null[number] for null in self.nulls]
        evened = dot(nulls, nulls) / NULL_TRIALS
        if self.base is not self._exact:  # a side may fold some of its weights before it rounds them
            weights = Squares.of(self.base[number] - self._exact[number])
            rows, columns = rows + weights.rows / 4, columns + weights.columns / 4
            effect = self._weighings[number](self.reference.thinned(self.base, self._exact)[number])
            evened += dot([effect], [effect]) / 4
        slack = _slack([noise[number] for _, noise in self._trials])
        # The order of a float32 sum matters more than the rounding of its result.
        slack *= ROUNDING_SLACK / _SLACK if self.precision.unit == FLOAT32_UNIT else 1
        floor = ROUNDING_SLACK * FLOAT32_UNIT
        usual = np.sqrt(np.maximum(columns, np.median(columns)))
        return _Limits(
            own.norm or 1.0,
            noise,
            slack * math.sqrt(rows.sum(1).mean()) + floor * own.norm,
            2 * slack * math.sqrt(rows.max()) + floor * own.norm,
            max(_COLUMN_SLACK, 2 * slack) * usual + max(floor, self.precision.unit) * np.sqrt(own.columns),
            _slack(nulls) * math.sqrt(evened) if evened and self.precision.unit > FLOAT32_UNIT else math.inf,
        )

    def _sizes(self, number: int, observed: Rows, weighed: Rows) -> Sizes:
        limits, left = self._limits[number], Squares.of(observed - self.base[number])
        with np.errstate(all="ignore"):
            ratios = [np.divide(left.norm, limits.whole), np.sqrt(left.rows.max()) / limits.row]
            ratios.append(math.sqrt(dot([weighed], [weighed])) / limits.weighed)
            if self.reference.same_columns[number] and len(observed) >= _ROWS_FOR_COLUMNS:
                ratios.append((np.sqrt(left.columns) / limits.columns).max(initial=0, where=left.columns > 0))
        excess = float(np.nan_to_num(np.max(ratios), nan=math.inf)) if left.norm else 0.0
        gap = left.norm if self.base is self._exact else Squares.of(observed - self._exact[number]).norm
        gap, residual, noise, allowed = (
            x / limits.scale for x in (gap, left.norm, limits.noise, limits.whole)
        )
        return Sizes(self.reference.names[number], gap, residual, noise, allowed, excess)


def _weighed(weighings: list[Weighing], thinned: Outputs) -> Outputs:
    return [weigh(values) for weigh, values in zip(weighings, thinned, strict=True)]


def _slack(samples: list[Rows]) -> float:
    """Noise with few free directions varies more in size. Then its samples are far from orthogonal."""
    norms = [math.sqrt(dot([sample], [sample])) or 1.0 for sample in samples]
    pairs = combinations(zip(samples, norms, strict=True), 2)
    cosines = [dot([x], [y]) / (x_norm * y_norm) for (x, x_norm), (y, y_norm) in pairs]
    spreads = (float(np.var(values, ddof=1)) for values in (cosines, np.log(norms)))
    per_direction = min(1, max(*spreads, 1 / samples[0].size))
    return float(max(_SLACK, 1.3 * (1 + 3 * math.sqrt(per_direction) + 3 * per_direction)))
