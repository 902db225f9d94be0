"""Holds a loop's texts against one hypothesis of how they came about."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stillsame.core.capabilities.decoding import Tokens
from stillsame.generation.filters import Ranking
from stillsame.generation.reference import DecodingSteps, ReferenceModel
from stillsame.generation.sequential_test import SequentialTest
from stillsame.generation.settings import DecodingSettings
from stillsame.generation.texts import TextSource

Scoring = Callable[[ReferenceModel, DecodingSettings, Sequence[Tokens]], list[DecodingSteps] | None]
"""Pairs each text's tokens with the logits that they came from. None if the texts cannot be read so."""

# Enough is known once a temperature off by this share would show, and a boundary token was due this often.
_RESOLUTION = 0.1
_EDGE_DUE = 30
# Greedy texts should all be one, so more than a few add nothing.
_GREEDY_TEXTS = 8


def as_written(
    reference: ReferenceModel, settings: DecodingSettings, texts: Sequence[Tokens]
) -> list[DecodingSteps]:
    return reference.steps(texts)


class ImpossibleToken(NamedTuple):
    text: Tokens
    """Up to and with the token."""
    step: int
    rank: int
    allowed: int
    banned: bool


@dataclass
class SampleTest:
    reference: ReferenceModel
    settings: DecodingSettings
    sequential: SequentialTest
    scoring: Scoring = as_written
    texts: list[Tokens] = field(default_factory=list)
    impossible: list[ImpossibleToken] = field(default_factory=list)
    tokens: int = 0
    near_ties: int = 0
    """Tokens that only rounding can have let in."""
    rejected: bool = False

    def add(self, texts: list[Tokens]) -> None:
        self.texts += texts
        texts = [text for text in texts if len(text) > len(self.reference.prompt)]
        read = self.scoring(self.reference, self.settings, texts)
        if read is None:
            self.rejected = True
            return
        for steps in DecodingSteps.joined(read).pieces() if read else ():
            self._add(Ranking(steps, self.settings))
        self.rejected = bool(self.impossible) or (not self.settings.greedy and self.sequential.rejects())

    def _add(self, ranking: Ranking) -> None:
        reference, settings, steps = self.reference, self.settings, ranking.steps

        def outside() -> list[int]:
            return list(np.flatnonzero(~ranking.possible(settings, reference.rounding)))

        def until(row: int) -> Tokens:
            return (*steps.before[row], int(steps.tokens[row]))

        # Rounding varies from text to text, so before a token is called impossible, its own is measured.
        rows = outside()
        while (
            rows and not self.impossible and self.scoring is as_written and reference.measure(until(rows[0]))
        ):
            rows = outside()
        allowed = ranking.allowed(settings)
        self.impossible += [
            ImpossibleToken(
                until(row),
                int(steps.number[row]) + 1,
                int(ranking.rank[row]) + 1,
                int(allowed[row]),
                not np.isfinite(ranking.chosen[row]),
            )
            for row in rows
        ]
        self.tokens += len(steps)
        self.near_ties += int((ranking.rank >= allowed).sum()) - len(rows)
        if not settings.greedy:
            self.sequential.add(ranking, reference.rounding)

    @property
    def filtered(self) -> bool:
        return not {"top_k", "top_p", "min_p"}.isdisjoint(self.settings.active())

    @property
    def settled(self) -> bool:
        return self.sequential.resolution <= _RESOLUTION and (
            not self.filtered or self.sequential.edge_due >= _EDGE_DUE
        )


def run_sample_test(
    reference: ReferenceModel,
    source: TextSource,
    settings: DecodingSettings,
    budget: int,
    start: list[Tokens],
    scoring: Scoring = as_written,
) -> SampleTest:
    """Draw texts until the hypothesis is rejected, enough is known, or `budget` tokens are spent."""
    test = SampleTest(
        reference, settings, SequentialTest(settings, reference.vocabulary, source.seed()), scoring
    )
    most_texts = budget
    if settings.greedy:
        budget, most_texts = budget // 8, 1 if reference.decoder.setup.own_loop else _GREEDY_TEXTS
    for texts in source.rounds(budget, most_texts, start):
        test.add(texts)
        if test.rejected or test.settled:
            break
    return test
