"""The distribution that settings promise at each step."""

from __future__ import annotations

from collections import Counter
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stillsame.core.capabilities.decoding import Logits, Tokens
from stillsame.generation.reference import DecodingSteps, LogitRounding
from stillsame.generation.settings import FILTERS, DecodingSettings

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]

# What a running sum of probabilities may be off by: roundings of its dtype, and float32 over a vocabulary.
_SUM_ROUNDINGS = 4
_LONG_SUM = 1e-5


class Ranking:
    """Each step's scores after penalties and bans, which is all that the order of tokens depends on."""

    def __init__(self, steps: DecodingSteps, settings: DecodingSettings) -> None:
        self.steps = steps
        self.scores = _scores(steps, settings)
        self.chosen = self.scores[np.arange(len(steps)), steps.tokens]
        self.rank: Counts = (self.scores > self.chosen[:, None]).sum(axis=1)
        self.unbanned: Counts = np.isfinite(self.scores).sum(axis=1)

    @cached_property
    def descending(self) -> Logits:
        """With minus infinity after the last, so that each token has a next."""
        ordered = np.sort(self.scores, axis=1)[:, ::-1]
        return np.pad(ordered, ((0, 0), (0, 1)), constant_values=-np.inf)

    def best_ids(self, width: int) -> Counts:
        ids = np.argpartition(-self.scores, width - 1, axis=1)[:, :width]
        return np.take_along_axis(ids, np.argsort(-np.take_along_axis(self.scores, ids, 1), axis=1), 1)

    def allowed(
        self, settings: DecodingSettings, rounding: LogitRounding | None = None, lean: int = 0
    ) -> Counts:
        """How many of the best tokens the filters keep: for certain if `lean` is -1, at most if it is 1."""
        slack = unit = 0.0
        if rounding is not None:
            slack = lean * rounding.most * max(settings.repetition_penalty, 1 / settings.repetition_penalty)
            unit = lean * (_SUM_ROUNDINGS * rounding.unit + _LONG_SUM)
        size, scale = self.unbanned, 1.0
        if settings.greedy:
            return np.minimum(size, self._with_near_ties(np.ones_like(size), slack))
        for stage in settings.order:
            if stage == "temperature":
                scale = 1 / settings.temperature
            elif stage == "top_k" and settings.top_k:
                size = np.minimum(size, self._with_near_ties(np.minimum(size, settings.top_k), slack))
            elif stage == "top_p" and settings.top_p < 1:
                odds = settings.top_p / (1 - settings.top_p) * np.exp(min(slack * scale, 30))
                nucleus = (self.mass_above(size, scale) < odds / (1 + odds) + unit).sum(axis=1)
                nucleus = np.clip(nucleus + settings.top_p_edge, 1, np.maximum(size, 1))
                size = np.minimum(size, self._with_near_ties(nucleus, slack))
            elif stage == "min_p" and settings.min_p:
                lowest = self.descending[:, :1] + np.log(settings.min_p) / scale - slack
                size = np.minimum(size, (self.descending >= lowest).sum(axis=1))
        return size

    def _with_near_ties(self, size: Counts, slack: float) -> Counts:
        rows = np.arange(len(size))
        if slack > 0:
            edge = self.descending[rows, np.maximum(size, 1) - 1] - slack
            return np.asarray((self.descending >= edge[:, None]).sum(axis=1))
        if slack < 0:
            return np.asarray((self.descending > (self.descending[rows, size] - slack)[:, None]).sum(axis=1))
        return size

    def _weights(self, size: Counts, scale: float) -> Floats:
        size = np.maximum(size, 1)
        head = self.descending[:, : size.max()].astype(np.float64)
        with np.errstate(invalid="ignore"):
            return np.where(np.arange(head.shape[1]) < size[:, None], np.exp((head - head[:, :1]) * scale), 0)

    def mass_above(self, size: Counts, scale: float) -> Floats:
        """By rank: the probability of all better tokens, among the best `size`."""
        weights = self._weights(size, scale)
        running = weights.cumsum(axis=1)
        return np.asarray((running - weights) / running[:, -1:])

    def possible(self, settings: DecodingSettings, rounding: LogitRounding) -> NDArray[np.bool_]:
        return np.asarray(self.rank < self.allowed(settings, rounding, 1))

    def log_probability(self, settings: DecodingSettings, rounding: LogitRounding) -> Floats:
        """Of each chosen token. One that rounding may have let in counts as allowed."""
        possible = self.possible(settings, rounding)
        if settings.greedy or not possible.any():
            return np.where(possible, 0.0, -np.inf)
        size = np.where(possible, np.maximum(self.allowed(settings), self.rank + 1), 1)
        total = self._weights(size, 1 / settings.temperature).sum(axis=1)
        with np.errstate(invalid="ignore"):
            logarithm = (self.chosen - self.descending[:, 0]) / settings.temperature - np.log(total)
        return np.where(possible, logarithm, -np.inf)


def ranking_key(settings: DecodingSettings) -> tuple[object, ...]:
    """Settings with one key share their rankings."""
    left_out = (*FILTERS, "order", "top_p_edge", "unseen")
    return tuple(value for name, value in vars(settings).items() if name not in left_out)


def _scores(steps: DecodingSteps, settings: DecodingSettings) -> Logits:
    if set(settings.active()) <= set(FILTERS):
        return steps.logits
    scores = steps.logits.copy()
    for row, before, number in zip(scores, steps.before, steps.number.tolist(), strict=True):
        if settings.repetition_penalty != 1:
            _penalise(
                row,
                before[len(before) - number :] if settings.penalty_form == "new-only" else before,
                settings,
            )
        row[_within(_banned(before, number, settings), row)] = -np.inf
        forced = settings.forced_bos_token_id if len(before) == 1 else ()
        if number + 1 == settings.max_new_tokens:
            forced = settings.forced_eos_token_id or forced
        if forced:
            row[:] = -np.inf
            row[_within(forced, row)] = 0
        row[_within(settings.suppress_tokens, row)] = -np.inf
        if number == (1 if settings.forced_bos_token_id and len(before) - number == 1 else 0):
            row[_within(settings.begin_suppress_tokens, row)] = -np.inf
    return scores


def _within(tokens: Tokens | list[int], row: Logits) -> list[int]:
    return [token for token in tokens if token < len(row)]


def _penalise(row: Logits, seen: Tokens, settings: DecodingSettings) -> None:
    times = Counter(_within(seen, row))
    ids = list(times)
    factor = settings.repetition_penalty ** (
        np.array(list(times.values())) if settings.penalty_form == "each-time" else 1
    )
    divided = (row[ids] > 0) | (settings.penalty_form == "unsigned")
    row[ids] = np.where(divided, row[ids] / factor, row[ids] * factor)


def _banned(before: Tokens, number: int, settings: DecodingSettings) -> list[int]:
    # transformers does not let the end token be a bad word.
    sequences = [
        sequence
        for sequence in settings.bad_words_ids
        if len(sequence) > 1 or sequence[0] not in settings.eos_token_id
    ]
    if size := settings.no_repeat_ngram_size:
        sequences += [before[start : start + size] for start in range(len(before) - size + 1)]
    banned = [
        sequence[-1]
        for sequence in sequences
        if len(sequence) == 1 or before[1 - len(sequence) :] == sequence[:-1]
    ]
    if len(before) < settings.min_length or number < settings.min_new_tokens:
        banned += settings.eos_token_id
    return banned
