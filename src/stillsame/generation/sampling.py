"""Holds a loop's texts against one account of how they came about."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stillsame.core.capabilities.decoding import Tokens
from stillsame.generation.bets import Bets
from stillsame.generation.filters import Ranking
from stillsame.generation.reference import Reference
from stillsame.generation.settings import Settings
from stillsame.generation.steps import Steps
from stillsame.generation.texts import Source

Reading = Callable[[Reference, Settings, Sequence[Tokens]], list[Steps] | None]
"""Pairs each text's tokens with the logits that they came from. None if the texts cannot be read so."""

# Enough is known once a temperature off by this share would show, and a boundary token was due this often.
_RESOLUTION = 0.1
_EDGE_DUE = 30
# Greedy texts should all be one, so more than a few add nothing.
_GREEDY_TEXTS = 8


def as_written(reference: Reference, settings: Settings, texts: Sequence[Tokens]) -> list[Steps]:
    return reference.steps(texts)


class Impossible(NamedTuple):
    text: Tokens
    """Up to and with the token."""
    step: int
    rank: int
    allowed: int
    banned: bool


@dataclass
class SampleTest:
    reference: Reference
    settings: Settings
    bets: Bets
    reading: Reading = as_written
    texts: list[Tokens] = field(default_factory=list)
    impossible: list[Impossible] = field(default_factory=list)
    tokens: int = 0
    near_ties: int = 0
    """Tokens that only rounding can have let in."""
    rejected: bool = False

    def add(self, texts: list[Tokens]) -> None:
        self.texts += texts
        texts = [text for text in texts if len(text) > len(self.reference.prompt)]
        read = self.reading(self.reference, self.settings, texts)
        if read is None:
            self.rejected = True
            return
        for steps in Steps.joined(read).pieces() if read else ():
            self._add(Ranking(steps, self.settings))
        self.rejected = bool(self.impossible) or (not self.settings.greedy and self.bets.won())

    def _add(self, ranking: Ranking) -> None:
        reference, settings, steps = self.reference, self.settings, ranking.steps

        def outside() -> list[int]:
            return list(np.flatnonzero(~ranking.possible(settings, reference.rounding)))

        def until(row: int) -> Tokens:
            return (*steps.before[row], int(steps.tokens[row]))

        # Rounding varies from text to text, so before a token is called impossible, its own is measured.
        rows = outside()
        while (
            rows and not self.impossible and self.reading is as_written and reference.measure(until(rows[0]))
        ):
            rows = outside()
        allowed = ranking.allowed(settings)
        self.impossible += [
            Impossible(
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
            self.bets.add(ranking, reference.rounding)

    @property
    def filtered(self) -> bool:
        return not {"top_k", "top_p", "min_p"}.isdisjoint(self.settings.active())

    @property
    def settled(self) -> bool:
        return self.bets.resolution <= _RESOLUTION and (not self.filtered or self.bets.edge_due >= _EDGE_DUE)


def hear(
    reference: Reference,
    source: Source,
    settings: Settings,
    budget: int,
    start: list[Tokens],
    reading: Reading = as_written,
) -> SampleTest:
    """Draw texts until the account is rejected, enough is known, or `budget` tokens are spent."""
    hearing = SampleTest(reference, settings, Bets(settings, reference.vocabulary, source.seed()), reading)
    most_texts = budget
    if settings.greedy:
        budget, most_texts = budget // 8, 1 if reference.decoder.setup.own_loop else _GREEDY_TEXTS
    for texts in source.rounds(budget, most_texts, start):
        hearing.add(texts)
        if hearing.rejected or hearing.settled:
            break
    return hearing
