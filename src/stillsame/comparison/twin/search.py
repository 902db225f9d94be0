"""Tries the known slips on the twin, and names the one whose effect the side's outputs show."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stillsame.comparison.twin.estimates import Estimate, Estimator
from stillsame.comparison.twin.reference import Outputs, dot, minus
from stillsame.comparison.twin.slips import Slip, known_slips
from stillsame.comparison.twin.twin import Sizes, Twin
from stillsame.core.fits import shortest
from stillsame.core.progress import announce
from stillsame.errors import StepFailed

# Counted in runs and not in seconds, so that the answer does not depend on the machine.
_MOST_SLIPS = 26
_MOST_RUNS = 38
# Some slip fits any one or two values.
_FEWEST_VALUES = 16
_MOST_LEADS = 3
_MOST_STEPS = 4
# A slip that leaves more than the noise is named only if it removes this share of the squared excess.
_MOST_OF_IT = 0.8
_AS_GOOD = 0.9
_CLEARLY_BETTER = 8
_ERRORS = 2.5
_LEAST_SHARE = 0.65


class Trial(NamedTuple):
    slip: Slip
    estimate: Estimate


class _Fitting(NamedTuple):
    """A slip whose estimate is near 1 and far from 0."""

    slip: Slip
    estimate: Estimate
    size: float
    left: Sizes


@dataclass(frozen=True)
class Named:
    slip: Slip
    estimate: Estimate
    size: float
    """The relative gap that it makes."""
    left: Sizes
    """Against the twin with the slip."""
    rivals: list[Slip]
    """Of other families, which fit nearly as well."""


@dataclass
class Search:
    named: Named | None = None
    ruled_out: list[Slip] = field(default_factory=list)
    untested: list[Slip] = field(default_factory=list)
    """Too small for these inputs to show, or past the limit of runs."""


def search(twin: Twin) -> Search:
    slips = known_slips(twin.reference.sites, twin.precision)
    enough = sum(values.size for values in twin.reference.observed) >= _FEWEST_VALUES
    return _Searcher(twin, slips).run() if slips and enough else Search(untested=slips)


class _Searcher:
    def __init__(self, twin: Twin, slips: list[Slip]) -> None:
        self._twin, self._reference, self._slips = twin, twin.reference, slips
        self._estimator = Estimator(twin, min(len(slips), _MOST_SLIPS))
        self._runs = 0
        self._fitting: list[_Fitting] = []

    def run(self) -> Search:
        found, leads = Search(untested=self._slips[_MOST_SLIPS:]), []
        for number, slip in enumerate(slips := self._slips[:_MOST_SLIPS]):
            announce("trying common mistakes", number, len(slips))
            if (trial := self._tried(slip)[0]) is None:
                continue
            if trial.estimate.significant and (slip.fitted or trial.estimate.share > 0):
                leads.append(trial)
                if trial.estimate.explained > _MOST_OF_IT and self._followed(trial):
                    break
            else:
                (found.ruled_out if slip.fitted or trial.estimate.tested else found.untested).append(slip)
        else:
            leads.sort(key=lambda lead: -lead.estimate.explained)
            unfollowed = [lead for lead in leads[:_MOST_LEADS] if lead.estimate.explained <= _MOST_OF_IT]
            if not self._far_values() and not any(map(self._followed, unfollowed)):
                self._narrow(leads)
        found.named = self._named()
        return found

    def _tried(self, slip: Slip, *, counts: bool = False) -> tuple[Trial | None, Outputs]:
        """With the slip's effect. A fitted number is only a candidate if it `counts`."""
        if self._runs >= _MOST_RUNS:
            return None, []
        self._runs += 1
        try:
            outputs = self._reference.run(None, slip)
        except StepFailed:  # the model does not run with this slip, so the side cannot have it
            return None, []
        effect = self._estimator.effect(outputs)
        if (estimate := self._estimator.estimate(effect)) is None:
            return None, []
        if (counts or not slip.fitted) and estimate.significant and self._is_whole(estimate):
            exact = self._reference.exact
            moved = minus(outputs, exact)
            size = max(
                (dot([x], [x]) / (dot([y], [y]) or 1)) ** 0.5 for x, y in zip(moved, exact, strict=True)
            )
            left = self._twin.sizes_of(minus(self._reference.observed, moved))
            self._fitting.append(_Fitting(slip, estimate, size, left))
        return Trial(slip, estimate), effect

    def _is_whole(self, estimate: Estimate) -> bool:
        """On coarsely quantised weights a slip has an effect that is only partly that on the reference."""
        lost = self._twin.sizes.noise**2 if self._twin.precision.quantised else 0.0
        return estimate.near_one or max(1 - lost, _LEAST_SHARE) <= estimate.share <= 1

    @property
    def _settled(self) -> bool:
        """A slip leaves so little that no other could do better."""
        return any(one.estimate.removed > _MOST_OF_IT and one.left.healthy for one in self._fitting)

    def _followed(self, lead: Trial) -> bool:
        if lead.slip.fitted:
            self._fit(lead)
        return self._settled

    def _far_values(self) -> bool:
        # A quantiser's noise can be as large as their effect.
        for slip in () if self._twin.sizes.healthy and not self._twin.precision.quantised else self._slips:
            for value in slip.fitted.far if slip.fitted else ():
                self._tried(replace(slip, theirs=value), counts=True)
                if self._settled:
                    return True
        return False

    def _fit(self, lead: Trial) -> None:
        """By the secant method, to the most usual or shortest number that the error allows."""
        (slip, estimate), limits = lead, lead.slip.fitted
        assert limits is not None
        value = slip.ours + estimate.share * (slip.theirs - slip.ours)
        error = estimate.error * abs(slip.theirs - slip.ours)
        before: tuple[float, Outputs | None] = slip.ours, None
        for _ in range(_MOST_STEPS):
            usual = min(limits.usual, key=lambda own: (own == slip.ours, abs(own - value)))
            value = max(
                usual if abs(usual - value) <= _ERRORS * error else shortest(value, error), limits.lowest
            )
            if abs(value - slip.ours) <= limits.rounding or value == before[0]:
                return
            trial, effect = self._tried(replace(slip, theirs=value), counts=True)
            if trial is None:
                return
            step = effect if before[1] is None else minus(effect, before[1])
            move = (
                (value - before[0])
                * dot(minus(self._estimator.residual, effect), step)
                / (dot(step, step) or 1)
            )
            error = trial.estimate.error * abs(value - slip.ours)
            if abs(move) <= error * (_ERRORS if value == usual else 1.5):
                return
            before, value = (value, effect), value + move

    def _narrow(self, leads: list[Trial]) -> None:
        """The slip may be in some of the layers only: halve them, and follow the better half."""
        for lead in leads[:2]:
            current = lead
            while not self._settled:
                tried = (self._tried(half)[0] for half in current.slip.halves())
                halves = [t for t in tried if t and (t.slip.fitted or t.estimate.share > 0)]
                better = max(halves, key=lambda half: half.estimate.explained, default=None)
                if better is None or better.estimate.explained <= current.estimate.explained:
                    break
                current = better
            if current.slip.fitted and _clearly_better(current.estimate, lead.estimate):
                self._fit(current)

    def _named(self) -> Named | None:
        if not self._fitting:
            return None
        best = max(self._fitting, key=lambda one: one.estimate.removed)
        # A part of the layers may fit a little better by chance.
        alike = [one for one in self._fitting if one.slip.family == best.slip.family]
        widest = max(alike, key=lambda one: (one.left.healthy, len(one.slip.paths), one.estimate.removed))
        slip, estimate, size, left = best if _clearly_better(best.estimate, widest.estimate) else widest
        if not left.healthy:
            before = self._twin.sizes
            if estimate.removed < _MOST_OF_IT * (1 - min(before.noise / before.residual, 0.5) ** 2):
                return None
            if left.residual < before.residual / 4:  # so large a change has a noise of its own
                left = Twin(self._reference, self._twin.precision.name, slip).sizes
        near = (one.slip for one in self._fitting if one.estimate.removed > _AS_GOOD * estimate.removed)
        rivals = {other.family: other for other in near if other.family != slip.family}
        return Named(slip, estimate, size, left, list(rivals.values()))


def _clearly_better(one: Estimate, other: Estimate) -> bool:
    return one.explained > other.explained * (1 + _CLEARLY_BETTER * (one.error / (one.share or 1)) ** 2)
