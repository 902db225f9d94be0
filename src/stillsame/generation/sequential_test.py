"""A sequential test of whether tokens are drawn as promised.

Each alternative has an e-value, which every token multiplies by a factor whose mean is at most 1 if the
promise holds. Their prior weights add up to 1, so by Ville's inequality the weighted sum ever reaches 1,000
with probability at most 1 in 1,000, however often it is looked at.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stillsame.core.capabilities.decoding import Tokens
from stillsame.generation.filters import Counts, Floats, Ranking
from stillsame.generation.reference import LogitRounding
from stillsame.generation.settings import DecodingSettings

ALARM_ODDS = 1000
_Mask = NDArray[np.bool_]

# The alternatives: an event comes so many times as often as promised, or the temperature is that much higher.
_FACTORS = np.array([0, 0.3, 0.6, 0.8, 1.25, 1.6, 3, 10])
_TEMPERATURE_RATIOS = np.array([0.5, 0.75, 0.9, 1.1, 1.3, 2])
_PRIOR_WEIGHTS = {"temperature": 0.35, "events": 0.45, "tokens": 0.2}
# The alarm comes about 4.5 standard errors out, so an effect of 6 sets it off nine times in ten.
_STANDARD_ERRORS = 6

EVENTS = {
    "best": "the most likely token",
    "first-best": "the most likely token as the first new one",
    "first-tail": "a token from the less likely half as the first new one",
    "edge": "the last token that the filters allow",
    "tail": "a token from the least likely tenth",
    "far-tail": "a token from the least likely hundredth",
    "low-id": "a token from the lower half of the ids",
    "previous": "the token just before",
    "seen": "a token that is already in the text",
    "echo": "the token that followed the same text in an earlier call",
    "same-rank-half": "a token from the same half of the ranks as the one before",
    "same-id-half": "a token from the same half of the ids as the one before",
}


class Deviation(NamedTuple):
    """An alternative that the tokens favour."""

    event: str
    """A key of `EVENTS`, or "temperature" or "token"."""
    seen: float
    expected: float
    token: int | None = None


@dataclass
class _Draws:
    """Steps with a choice, over the tokens that are allowed for certain, best first."""

    ids: Counts
    probability: Floats
    scaled: Floats
    column: Counts
    size: Counts
    number: Counts
    before: list[Tokens]

    def at_choice(self, values: NDArray[Any]) -> NDArray[Any]:
        return values[np.arange(len(self.column)), self.column]


class SequentialTest:
    def __init__(self, settings: DecodingSettings, vocabulary: int, seed: int) -> None:
        self._settings = settings
        self._random = np.random.default_rng(seed)
        self._temperature = np.zeros(len(_TEMPERATURE_RATIOS))
        self._events = np.zeros((len(EVENTS), len(_FACTORS)))
        self._counts = np.zeros((len(EVENTS), 2))
        self._drawn, self._due, self._leeway = np.zeros((3, vocabulary))
        self._surprise = np.zeros(2)
        self._followed: dict[Tokens, int] = {}
        self._halves = {"same-rank-half": False, "same-id-half": False}
        self._information = self._bias = 0.0
        self.judged = 0
        """Tokens that were allowed for certain."""
        self.edge_due = 0.0
        """How often the last token that the filters allow should have come."""

    def add(self, ranking: Ranking, rounding: LogitRounding) -> None:
        """A token that rounding may have let in or kept out is left out, and so is its probability."""
        settings = self._settings
        certain = ranking.allowed(settings, rounding, -1)
        usable = (ranking.rank < certain) & ~np.isin(ranking.steps.tokens, settings.unseen)
        self.judged += int(usable.sum())
        rows = np.flatnonzero(usable & (certain > 1))
        if not len(rows):
            return
        draws = self._draws(ranking, rows, certain[rows])
        # Rounding moves each probability by about this share, which must not count as evidence.
        drift = rounding.typical / settings.temperature
        self._test_temperature(draws, drift)
        for index, (happened, chance) in enumerate(self._outcomes(draws)):
            gain = (_FACTORS - 1)[:, None]
            mean = 1 + gain * chance + np.abs(gain) * drift * 2 * chance * (1 - chance)
            with np.errstate(divide="ignore"):
                factors = np.where(happened, _FACTORS[:, None], 1) / np.maximum(mean, 1e-12)
                self._events[index] += np.log(factors).sum(axis=1)
            self._counts[index] += happened.sum(), chance.sum()
        due = np.bincount(draws.ids.ravel(), draws.probability.ravel(), len(self._due))
        self._due += due
        self._leeway += 2 * drift * due
        self._drawn += np.bincount(ranking.steps.tokens[rows], minlength=len(self._due))
        at_edge = (certain == ranking.allowed(settings))[rows]
        self.edge_due += float(draws.probability[np.arange(len(rows)), draws.size - 1][at_edge].sum())

    def _draws(self, ranking: Ranking, rows: Counts, size: Counts) -> _Draws:
        width, steps = int(size.max()), ranking.steps
        ids, head = ranking.best_ids(width)[rows], ranking.descending[rows, :width].astype(np.float64)
        live = (np.arange(width) < size[:, None]) & ~np.isin(ids, self._settings.unseen)
        top = np.where(live, head, -np.inf).max(axis=1, keepdims=True)
        scaled = np.where(live, head - top, 0) / self._settings.temperature
        weights = np.exp(scaled) * live
        column = (ids == steps.tokens[rows, None]).argmax(axis=1)
        before = [steps.before[row] for row in rows]
        probability = weights / weights.sum(axis=1, keepdims=True)
        return _Draws(ids, probability, np.maximum(scaled, -700), column, size, steps.number[rows], before)

    def _test_temperature(self, draws: _Draws, drift: float) -> None:
        chance = draws.probability
        for index, ratio in enumerate(_TEMPERATURE_RATIOS):
            factor = np.exp(draws.scaled * (1 / ratio - 1))
            mean = (chance * factor).sum(axis=1)
            mean += drift * (chance * np.abs(factor - mean[:, None])).sum(axis=1)
            self._temperature[index] += (np.log(draws.at_choice(factor)) - np.log(mean)).sum()
        average = (chance * draws.scaled).sum(axis=1, keepdims=True)
        self._surprise -= draws.at_choice(draws.scaled).sum(), average.sum()
        self._information += float((chance * (draws.scaled - average) ** 2).sum())
        self._bias += drift * float((chance * np.abs(draws.scaled - average)).sum())

    def _outcomes(self, draws: _Draws) -> list[tuple[_Mask, Floats]]:
        """For each event and step: whether it happened, and its promised chance."""
        ids, chance, count = draws.ids, draws.probability, len(draws.column)
        columns, chosen = np.arange(ids.shape[1]), draws.at_choice(ids)

        def one_of(members: _Mask) -> tuple[_Mask, Floats]:
            members = np.broadcast_to(members, ids.shape)
            return draws.at_choice(members).astype(bool), np.minimum((chance * members).sum(axis=1), 1)

        def quantile(earlier: _Mask) -> Floats:
            """Uniform on [0, 1] if the promise holds."""
            share = self._random.random(count) * draws.at_choice(chance)
            return np.asarray((chance * earlier).sum(axis=1) + share)

        by_rank, by_id = quantile(columns < draws.column[:, None]), quantile(ids < chosen[:, None])
        first = draws.number == 0
        earlier = np.empty(count, dtype=np.int64)
        seen = np.zeros((count, len(self._due)), dtype=bool)
        for row, (before, token) in enumerate(zip(draws.before, chosen.tolist(), strict=True)):
            earlier[row], self._followed[before] = self._followed.get(before, -1), token
            seen[row, [t for t in before if t < len(self._due)]] = True
        outcomes = {
            "best": one_of(columns == 0),
            "first-best": one_of((columns == 0) & first[:, None]),
            "first-tail": ((by_rank > 0.5) & first, first / 2),
            "edge": one_of(columns == draws.size[:, None] - 1),
            "tail": (by_rank > 0.9, np.full(count, 0.1)),
            "far-tail": (by_rank > 0.99, np.full(count, 0.01)),
            "low-id": (by_id < 0.5, np.full(count, 0.5)),
            "previous": one_of(ids == np.array([before[-1] for before in draws.before])[:, None]),
            "seen": one_of(np.take_along_axis(seen, ids, 1)),
            "echo": one_of(ids == earlier[:, None]),
        }
        for name, quantiles in (("same-rank-half", by_rank), ("same-id-half", by_id)):
            halves = np.append(self._halves[name], quantiles > 0.5)
            outcomes[name] = halves[1:] == halves[:-1], np.full(count, 0.5)
            self._halves[name] = bool(halves[-1])
        return [outcomes[name] for name in EVENTS]

    def _log_e_values(self) -> dict[str, Floats]:
        """Weighted by their priors, by group and by what each is about."""
        gain = _FACTORS - 1
        # A token's factor is f when it comes, over 1 + (f - 1) p at each step, which is below exp((f - 1) p).
        tokens = self._drawn[:, None] * np.log(np.maximum(_FACTORS, 1e-300))
        tokens -= self._due[:, None] * gain + self._leeway[:, None] * np.abs(gain)
        groups = {"temperature": self._temperature[None], "events": self._events, "tokens": tokens}
        return {
            name: np.logaddexp.reduce(logs, axis=1) + math.log(_PRIOR_WEIGHTS[name] / logs.size)
            for name, logs in groups.items()
        }

    def rejects(self) -> bool:
        return bool(
            np.logaddexp.reduce(np.concatenate(list(self._log_e_values().values()))) >= math.log(ALARM_ODDS)
        )

    def deviations(self) -> list[Deviation]:
        """The one with the largest e-value, and then the others that would have sounded the alarm alone."""
        log_e = self._log_e_values()
        token = int(log_e["tokens"].argmax())
        found = [
            (
                log_e["temperature"][0],
                Deviation("temperature", float(self._surprise[0]), float(self._surprise[1])),
            ),
            (
                log_e["tokens"][token],
                Deviation("token", float(self._drawn[token]), float(self._due[token]), token),
            ),
            *(
                (log_e["events"][index], Deviation(name, *self._counts[index].tolist()))
                for index, name in enumerate(EVENTS)
            ),
        ]
        found.sort(key=lambda pair: -pair[0])
        return [
            deviation
            for place, (log, deviation) in enumerate(found)
            if not place or log >= math.log(ALARM_ODDS)
        ]

    @property
    def resolution(self) -> float:
        """The relative error in the temperature that would have been found nine times in ten."""
        if not self._information:
            return math.inf
        return _STANDARD_ERRORS / math.sqrt(self._information) + self._bias / self._information
