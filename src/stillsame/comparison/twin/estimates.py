"""How much of a slip's effect is in a side's outputs: 0 without the slip, 1 with it.

Rounding noise is spread over many directions, and a slip has one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from stillsame.comparison.twin.reference import Outputs, dot, dots
from stillsame.comparison.twin.twin import NULL_TRIALS, Twin

_FALSE_ALARMS = 1e-3
_LEAST_NOISE = 0.1
_FEW_VALUES = 256


@dataclass(frozen=True)
class Estimate:
    share: float
    error: float
    """Its standard error, with the bias that healthy twins show."""
    threshold: float
    """How many errors chance may reach, over all the slips that are tried."""
    size: float
    """The effect's squared length, as a share of the residual's."""

    @property
    def significant(self) -> bool:
        return abs(self.share) > self.threshold * self.error

    @property
    def near_one(self) -> bool:
        return abs(self.share - 1) <= max(3 * self.error, 0.1)

    @property
    def tested(self) -> bool:
        """The slip would have stood out."""
        return self.threshold * self.error < 1

    @property
    def explained(self) -> float:
        """The share of the squared residual that lies along the effect."""
        return self.share**2 * self.size

    @property
    def removed(self) -> float:
        """The share that goes once the slip is made as it is."""
        return (2 * self.share - 1) * self.size


class Estimator:
    def __init__(self, twin: Twin, tests: int) -> None:
        self._reference = reference = twin.reference
        self._weighed, self._nulls = twin.weighed, twin.nulls
        self.residual = self._weighed(reference.thinned(reference.observed, twin.base))
        self._residual_size = dot(self.residual, self.residual)
        self._null_size = sum(dot(null, null) for null in self._nulls) / NULL_TRIALS
        # A side may have less noise than the twin, but few values can look so by chance.
        self._least_noise = min(1, _LEAST_NOISE + _FEW_VALUES / sum(x.size for x in self.residual))
        self._chance = -NormalDist().inv_cdf(_FALSE_ALARMS / 2 / tests)

    def effect(self, slipped: Outputs) -> Outputs:
        return self._weighed(self._reference.thinned(slipped, self._reference.exact))

    def estimate(self, effect: Outputs) -> Estimate | None:
        """None for a slip that changes nothing here."""
        own, along = dots(effect, effect), dots(effect, self.residual)
        size, prompts = float(own.sum()), self._reference.prompts
        if not (0 < size < math.inf and 0 < self._residual_size < math.inf):
            return None
        share = float(along.sum()) / size
        left = max(self._residual_size - share**2 * size, 0)
        chance = np.array([dots(effect, null) for null in self._nulls])
        chance *= math.sqrt(max(left / self._null_size, self._least_noise)) if self._null_size else 0
        misfit = along - share * own
        # Rows may be independent, or only prompts. Rounding also has a bias that all prompts share.
        variances = [
            np.square(misfit).sum(),
            np.square(np.bincount(prompts, misfit)).sum(),
            np.square(chance).sum(1).mean(),
            np.mean([np.square(np.bincount(prompts, null)).sum() for null in chance]),
            np.square(chance.sum(1)).mean(),
        ]
        threshold = _student(self._chance, NULL_TRIALS * size**2 / np.square(own).sum())
        return Estimate(share, math.sqrt(max(variances)) / size, threshold, size / self._residual_size)


def _student(normal: float, freedom: float) -> float:
    """About Student's quantile, from the normal one."""
    return math.sqrt(freedom * math.expm1(normal**2 * (freedom - 1.5) / (freedom - 1) ** 2))
