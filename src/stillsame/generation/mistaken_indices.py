"""Top-k filters that confuse token ids with ranks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stillsame.core.capabilities.decoding import Tokens
from stillsame.generation.filters import Ranking
from stillsame.generation.sampling import SampleTest
from stillsame.generation.steps import Steps
from stillsame.generation.texts import Source
from stillsame.generation.words import finding
from stillsame.report import Finding
from stillsame.wording import count

_FURTHER_TOKENS = 16


def found(hearing: SampleTest, source: Source, symptom: Finding) -> Finding | None:
    k = hearing.settings.top_k
    if not hearing.impossible or "top_k" not in hearing.settings.active():
        return None
    mistakes = (
        (
            _order_as_rank,
            "argsort-as-rank",
            f"top_k takes the result of argsort for ranks, so it keeps an arbitrary {count(k, 'token')}",
            "argsort gives the token at each rank. Use topk, or take argsort twice for each token's rank.",
        ),
        (
            _rank_as_token,
            "rank-as-token",
            f"the place of the chosen token among the best {k} is returned as if it were its id",
            "Look the place up in the indices that topk returns.",
        ),
    )
    for explains, kind, message, fix in mistakes:
        if explains(hearing, _ranking(hearing, hearing.texts)):
            texts = [text for group in source.rounds(_FURTHER_TOKENS, _FURTHER_TOKENS, []) for text in group]
            if explains(hearing, ranking := _ranking(hearing, texts)):
                fit = f"this mistake keeps all {count(len(ranking.steps), 'token')} of further calls"
                evidence = {**symptom.evidence, "proof": f"{fit}. As declared, {symptom.message}"}
                again = not ranking.possible(hearing.settings, hearing.reference.rounding).all()
                return finding(hearing.reference, kind, message, fix, evidence, confirmed=again)
    return None


def _ranking(hearing: SampleTest, texts: Sequence[Tokens]) -> Ranking:
    reference = hearing.reference
    texts = [text for text in texts if len(text) > len(reference.prompt)] or [hearing.impossible[0].text]
    return Ranking(Steps.joined(reference.steps(texts)), hearing.settings)


def _order_as_rank(hearing: SampleTest, ranking: Ranking) -> bool:
    """Id i is then kept if the token at rank i has an id below k, give or take near-ties."""
    at_rank = ranking.descending[np.arange(len(ranking.steps)), ranking.steps.tokens]
    lowest_ids = ranking.scores[:, : hearing.settings.top_k]
    near = np.isclose(lowest_ids, at_rank[:, None], rtol=0, atol=hearing.reference.rounding.most)
    if not near.any(axis=1).all():
        return False
    # Coarse rounding makes nearly every rank a near-tie, and then the fit says nothing.
    others = ranking.descending[:, :-1][:, :: max(1, ranking.scores.shape[1] // 64)]
    by_chance = np.isclose(
        lowest_ids[:, None], others[..., None], rtol=0, atol=hearing.reference.rounding.most
    )
    return bool(np.log(np.maximum(by_chance.any(axis=2).mean(axis=1), 1e-3)).sum() < np.log(1e-3))


def _rank_as_token(hearing: SampleTest, ranking: Ranking) -> bool:
    return bool((ranking.steps.tokens < hearing.settings.top_k).all())
