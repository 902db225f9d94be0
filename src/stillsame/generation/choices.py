"""Judges the tokens that an engine chose, where its logits are noisy and cannot be seen.

Noise lets a token win a near-tie, so no one token proves much. Together they show how large the noise is, and
whether a known slip makes them more likely than the reference does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stillsame.comparison.twin import Reference, Twin
from stillsame.comparison.twin.slips import Slip, known_slips
from stillsame.core.capabilities.decoding import Tokens
from stillsame.core.precision import precision_named
from stillsame.core.progress import announce
from stillsame.errors import NotApplicable, StepFailed
from stillsame.generation.filters import Floats, Ranking
from stillsame.generation.reference import DecodingSteps, LogitRounding
from stillsame.generation.scoring import Scored
from stillsame.generation.sequential_test import ALARM_ODDS
from stillsame.generation.settings import DecodingSettings
from stillsame.report import Finding
from stillsame.wording import count

USUAL_QUANTISERS = ("q8_0", "q4_k")

_CANDIDATES = 64
# Two errors of size 1 differ as a logistic variable of scale 0.78 does. Half as much again is allowed.
_SCALE = 1.2
_LARGER = np.array([2, 4, 8, 16, 256, 65536])
_ANY_SCALE = np.logspace(-8, 2, 11, base=2, dtype=np.float64)
_NEAR_TIE = 3
_LEAST_NOISE = 1e-5
# The others seldom change a token.
_LARGE_SLIPS = ("rope-base", "rope-layout", "position-offset")


@dataclass(frozen=True)
class Choices:
    steps: DecodingSteps
    settings: DecodingSettings
    scored: Scored
    """The same steps, for the twin."""

    @cached_property
    def _ranking(self) -> Ranking:
        return Ranking(self.steps, self.settings)

    @cached_property
    def _ids(self) -> NDArray[np.int64]:
        """At each step the best tokens. The chosen one is among them, if need be as the last."""
        ids = self._ranking.best_ids(min(_CANDIDATES, self.steps.logits.shape[1]))
        lacking = (ids != self.steps.tokens[:, None]).all(axis=1)
        ids[lacking, -1] = self.steps.tokens[lacking]
        return ids

    @cached_property
    def _scores(self) -> Floats:
        return np.take_along_axis(self._ranking.scores, self._ids, 1).astype(np.float64).clip(-1e30)

    @cached_property
    def _first_times(self) -> NDArray[np.bool_]:
        """An engine makes one error on one text, however often it comes to it."""
        keys: Sequence[Tokens] = [
            (*b, int(t)) for b, t in zip(self.steps.before, self.steps.tokens, strict=True)
        ]
        firsts = {key: row for row, key in reversed(list(enumerate(keys)))}
        return np.isin(np.arange(len(keys)), list(firsts.values()))

    @cached_property
    def _reference(self) -> Reference:
        logits = np.take_along_axis(self.steps.logits, self._ids, 1)
        observed = self.scored.observed(self._ids.tolist(), logits.tolist())
        if self.scored.logits.shape != self.steps.logits.shape:
            raise StepFailed("the model gives different logits for a batch of whole texts")
        reference = Reference(self.scored.scorer.runner, [observed])
        (exact,), (given,) = reference.exact, reference.observed
        if np.linalg.norm(exact - given) > np.linalg.norm(given) / 4:
            raise StepFailed("the model gives different logits for a batch of whole texts")
        return reference

    def noise(self, precision: str) -> float:
        """The typical error of one logit."""
        scale = math.sqrt(np.mean(np.square(self._reference.exact)))
        return max(Twin(self._reference, precision).sizes.noise * scale, _LEAST_NOISE)

    def _log_likelihoods(self, scores: Floats, noise: float, scales: Floats) -> Floats:
        """Of all the choices, for each scale of the errors."""
        settings, chosen = self.settings, self._ids == self.steps.tokens[:, None]
        counted = self._first_times
        if settings.greedy:
            weights = scores / scales[:, None, None]
        else:
            allowed = self._ranking.allowed(settings, LogitRounding(_NEAR_TIE * noise), 1)
            cut = allowed < scores.shape[1]
            counted = cut | (self._ranking.rank < scores.shape[1] - 1)
            edge = -np.sort(-scores)[np.arange(len(scores)), np.where(cut, allowed, 0)]
            outside = np.where(cut[:, None], edge[:, None] - scores, -np.inf)
            weights = scores / settings.temperature - np.logaddexp(0, outside / scales[:, None, None])
        each = weights[:, chosen] - np.logaddexp.reduce(weights, axis=2)
        return np.asarray(each[:, counted].sum(axis=1))

    def fit(self, noise: float, scores: Floats | None = None) -> bool:
        """Errors of this size in the logits account for the choices as well as larger ones do."""
        scales = _SCALE * noise * np.append(1, _LARGER)
        due, *larger = self._log_likelihoods(self._scores if scores is None else scores, noise, scales)
        return bool(np.logaddexp.reduce(larger) - due < math.log(ALARM_ODDS * len(larger)))

    def slip(self, noise: float, check: str, names: dict[str, str]) -> Finding | None:
        """The known slip that the choices point to, if any. `names` has "ours" and "theirs"."""
        try:
            reference = self._reference
        except (StepFailed, NotApplicable):
            return None
        slips = [
            own for slip in known_slips(reference.sites, precision_named("float32")) for own in _large(slip)
        ]
        best, found = float(self._log_likelihoods(self._scores, noise, _ANY_SCALE).max()), None
        plain, best = best, best + math.log(ALARM_ODDS * max(len(slips), 1))
        for number, slip in enumerate(slips):
            announce("trying common mistakes", number, len(slips))
            try:
                scores = self._scores + reference.run(None, slip)[0] - reference.exact[0]
            except StepFailed:  # the model does not run with it, so the engine cannot have it
                continue
            if (fit := float(self._log_likelihoods(scores, noise, _ANY_SCALE).max())) > best:
                best, found = fit, (slip, scores)
        if found is None:
            return None
        (kind, message, fix), explains = found[0].in_words(), self.fit(noise, found[1])
        proof = (
            f"in {names['ours']}, this mistake would make the {count(len(self.steps), 'token')} "
            f"1e{(best - plain) / math.log(10):.0f} times as likely, and "
            f"{'leaves no more than noise' if explains else 'leaves more than noise'}"
        )
        return Finding(
            check=check,
            kind=kind,
            where=found[0].paths[0],
            message=message.format(**names),
            confirmed=explains,
            evidence={"proof": proof},
            fix=fix.format(**names),
        )

    def in_words(self) -> str:
        """How far the choices are from the reference's."""
        ranking, rows = self._ranking, np.arange(len(self.steps))
        short = ranking.descending[rows, ranking.allowed(self.settings) - 1] - ranking.chosen
        outside = f"{int((short > 0).sum()):,} of {count(len(rows), 'token')}"
        return f"{outside} lie outside what {self.settings} allows, by up to {short.max():.2g} in the logits"


def _large(slip: Slip) -> list[Slip]:
    if slip.family not in _LARGE_SLIPS:
        return []
    return [replace(slip, theirs=value) for value in slip.fitted.far] if slip.fitted else [slip]
