"""Names the way in which rejected texts came about, and tries that hypothesis on new texts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stillsame.core.capabilities.decoding import Tokens
from stillsame.errors import StepFailed
from stillsame.generation.filters import Ranking, ranking_key
from stillsame.generation.hypotheses import Hypothesis, at_temperature, of_context, of_settings
from stillsame.generation.reference import DecodingSteps, ReferenceModel, loop_finding, token_name
from stillsame.generation.sampling import SampleTest, as_written, run_sample_test
from stillsame.generation.sequential_test import EVENTS, Deviation
from stillsame.generation.texts import TextSource
from stillsame.report import Finding
from stillsame.wording import count

_MOST_VALUES = 2**22
_MOST_TRIED = 3
# A hypothesis that needs passes of its own is given up when it is this far behind after two texts.
_HOPELESS = 8.0
# New texts confirm a hypothesis if they make it this many times as likely as the settings.
_CONFIRMING_ODDS = 20

_REUSE = ("echo", "same-rank-half", "same-id-half")
# Other faults also make such draws somewhat more common. Reused numbers make them the rule.
_MOSTLY = 0.5

_FURTHER_TOKENS = 16


class _Likelihoods:
    """How likely each hypothesis makes some texts."""

    def __init__(self, reference: ReferenceModel, texts: Sequence[Tokens]) -> None:
        self._reference, self._texts = reference, texts
        self._rankings: dict[tuple[object, ...], Ranking | None] = {}

    def ranking(self, hypothesis: Hypothesis) -> Ranking | None:
        key = (hypothesis.scoring, *ranking_key(hypothesis.settings))
        if key not in self._rankings:
            try:
                read = hypothesis.scoring(self._reference, hypothesis.settings, self._texts)
            except StepFailed:  # such as a text that one more token makes too long
                read = None
            self._rankings[key] = Ranking(DecodingSteps.joined(read), hypothesis.settings) if read else None
        return self._rankings[key]

    def log_likelihood(self, hypothesis: Hypothesis) -> float:
        if (ranking := self.ranking(hypothesis)) is None:
            return -math.inf
        fit = ranking.log_probability(hypothesis.settings, self._reference.rounding).sum()
        return float(fit) + ranking.steps.hidden_cost - hypothesis.prior_cost


def diagnose(test: SampleTest, source: TextSource, budget: int) -> Finding:
    reference, declared = test.reference, test.settings
    observed = _impossible(test) if test.impossible else _misfit(test)
    if mistake := _index_mistake(test, source, observed):
        return mistake
    more = [] if declared.greedy else list(source.rounds(budget // 4, budget, test.texts))[1:]
    texts = _to_explain(test, [text for group in more for text in group])
    promised = Hypothesis("", "", "", declared)
    for hypothesis in _ranked(reference, promised, texts)[:_MOST_TRIED]:
        retest = run_sample_test(reference, source, hypothesis.settings, budget // 2, [], hypothesis.scoring)
        if not retest.rejected:
            likelihoods = _Likelihoods(reference, _some(reference, retest.texts))
            gain = (
                math.inf
                if (old := likelihoods.log_likelihood(promised)) == -math.inf
                else likelihoods.log_likelihood(hypothesis) - old
            )
            confirmed = gain + hypothesis.prior_cost >= math.log(_CONFIRMING_ODDS)
            return _finding_for(test, observed, hypothesis, retest.tokens, confirmed=confirmed)
    return observed


def _to_explain(test: SampleTest, more: list[Tokens]) -> list[Tokens]:
    """Those with an impossible token come first."""
    starts = [item.text for item in test.impossible]
    texts = sorted(test.texts + more, key=lambda text: not any(text[: len(s)] == s for s in starts))
    return _some(test.reference, list(dict.fromkeys(texts)) if test.settings.greedy else texts)


def _some(reference: ReferenceModel, texts: list[Tokens]) -> list[Tokens]:
    texts = [text for text in texts if len(text) > len(reference.prompt)]
    sizes = np.cumsum([(len(text) - len(reference.prompt)) * reference.vocabulary for text in texts])
    return texts[: max(2, int(np.searchsorted(sizes, _MOST_VALUES)))]


def _ranked(reference: ReferenceModel, promised: Hypothesis, texts: list[Tokens]) -> list[Hypothesis]:
    """The hypotheses that explain the texts better than the settings do, best first."""
    declared, few, every = (
        promised.settings,
        _Likelihoods(reference, texts[:2]),
        _Likelihoods(reference, texts),
    )
    ranking = every.ranking(promised)
    assert ranking is not None
    candidates = [*of_settings(declared, ranking), *of_context(declared, reference.prompt)]
    early = {hypothesis: few.log_likelihood(hypothesis) for hypothesis in candidates}
    bar = max(early.values()) - _HOPELESS
    fits = {
        hypothesis: every.log_likelihood(hypothesis)
        for hypothesis, fit in early.items()
        if fit > -math.inf and (hypothesis.scoring is as_written or fit > bar)
    }
    best = max(fits, key=fits.__getitem__, default=promised)
    if best.prior_cost and best.changes(declared).keys() == {"temperature"} and not declared.greedy:
        finer = (at_temperature(declared, best.settings.temperature * r) for r in (0.9, 0.95, 1.05, 1.1))
        fits.update((hypothesis, every.log_likelihood(hypothesis)) for hypothesis in finer)
    floor = every.log_likelihood(promised)
    ranked = sorted((v for v in fits if fits[v] > floor), key=lambda hypothesis: -fits[hypothesis])
    # One of each sort: if the best temperature does not fit, the second best will not.
    sorts = {(v.scoring, *v.changes(declared), v.kind): v for v in reversed(ranked)}
    return [hypothesis for hypothesis in ranked if hypothesis in sorts.values()]


def _finding_for(
    test: SampleTest, observed: Finding, hypothesis: Hypothesis, tokens: int, *, confirmed: bool
) -> Finding:
    changes = hypothesis.changes(test.settings)
    proof = f"scored in this way, all {count(tokens, 'token')} of further calls fit"
    if not confirmed:
        proof += ", but they also fit the settings"
    evidence = {
        **observed.evidence,
        "proof": f"{proof}. As declared, {observed.message}",
        **({"fits": changes} if changes else {}),
    }
    found = loop_finding(test.reference, hypothesis.kind, hypothesis.message, hypothesis.fix, evidence)
    return replace(found, confirmed=confirmed)


def _impossible(test: SampleTest) -> Finding:
    """What is wrong with the texts, short of why."""
    reference, first = test.reference, test.impossible[0]
    token = first.text[-1]
    allowed = "only the best is" if first.allowed == 1 else f"the best {first.allowed:,} are"
    why = "is ruled out there" if first.banned else f"has rank {first.rank:,} where {allowed} allowed"
    return loop_finding(
        reference,
        "impossible-token",
        f"{len(test.impossible):,} of {count(test.tokens, 'token')} cannot come "
        f"from {test.settings}; at step {first.step}, {token_name(reference, token)} {why}",
        "Check the loop's filters, and that its model, cache and positions give the logits of a full pass.",
        {
            "step": first.step,
            "token": token,
            "rank": None if first.banned else first.rank,
            "text": reference.decoder.spelling(token),
            "impossible": len(test.impossible),
            "samples": test.tokens,
        },
    )


def _misfit(test: SampleTest) -> Finding:
    deviations = test.sequential.deviations()
    reused = _reuse(test, deviations)
    deviation = reused or next((other for other in deviations if other.event not in _REUSE), deviations[0])
    kind, fix = "distribution", "Check what the loop does to the logits, and how it draws from them."
    evidence = {"samples": test.tokens, "seen": deviation.seen, "expected": deviation.expected}
    if deviation.event == "temperature":
        way = "unlikely" if deviation.seen > deviation.expected else "likely"
        message = f"in {count(test.tokens, 'token')}, {way} ones come too often for {test.settings}"
    else:
        what = (
            EVENTS[deviation.event]
            if deviation.token is None
            else token_name(test.reference, deviation.token)
        )
        came = f"came {count(round(deviation.seen), 'time')}" if deviation.seen else "never came"
        message = (
            f"in {count(test.tokens, 'token')}, {what} {came}, "
            f"where {test.settings} should give about {deviation.expected:,.0f}"
        )
        if deviation.token is not None:
            evidence["token"] = deviation.token
        if not deviation.seen:
            kind, fix = (
                "never-drawn",
                "Look for a mask or a filter that takes out more than the settings say.",
            )
    if reused:
        kind = "reused-randomness"
        fix = "Seed once, outside the loop and outside generate, and draw new numbers for each token."
        if len(set(test.texts)) == 1:
            message = f"all {count(len(test.texts), 'call')} gave one text, whatever the seed: {message}"
    return loop_finding(test.reference, kind, message, fix, evidence)


def _reuse(test: SampleTest, deviations: list[Deviation]) -> Deviation | None:
    for deviation in deviations:
        if deviation.event == "echo" and len(set(test.texts)) <= len(test.texts) * _MOSTLY:
            if deviation.seen > deviation.expected:
                return deviation
        elif deviation.event in _REUSE and deviation is deviations[0] and deviation.seen > deviation.expected:
            return deviation
    return None


def _index_mistake(test: SampleTest, source: TextSource, observed: Finding) -> Finding | None:
    """A top-k filter that confuses token ids with ranks."""
    k = test.settings.top_k
    if not test.impossible or "top_k" not in test.settings.active():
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
        if explains(test, _ranking(test, test.texts)):
            texts = [text for group in source.rounds(_FURTHER_TOKENS, _FURTHER_TOKENS, []) for text in group]
            if explains(test, ranking := _ranking(test, texts)):
                fit = f"this mistake keeps all {count(len(ranking.steps), 'token')} of further calls"
                evidence = {**observed.evidence, "proof": f"{fit}. As declared, {observed.message}"}
                again = not ranking.possible(test.settings, test.reference.rounding).all()
                return loop_finding(test.reference, kind, message, fix, evidence, confirmed=again)
    return None


def _ranking(test: SampleTest, texts: Sequence[Tokens]) -> Ranking:
    reference = test.reference
    texts = [text for text in texts if len(text) > len(reference.prompt)] or [test.impossible[0].text]
    return Ranking(DecodingSteps.joined(reference.steps(texts)), test.settings)


def _order_as_rank(test: SampleTest, ranking: Ranking) -> bool:
    """Id i is then kept if the token at rank i has an id below k, give or take near-ties."""
    at_rank = ranking.descending[np.arange(len(ranking.steps)), ranking.steps.tokens]
    lowest_ids = ranking.scores[:, : test.settings.top_k]
    near = np.isclose(lowest_ids, at_rank[:, None], rtol=0, atol=test.reference.rounding.most)
    if not near.any(axis=1).all():
        return False
    # Coarse rounding makes nearly every rank a near-tie, and then the fit says nothing.
    others = ranking.descending[:, :-1][:, :: max(1, ranking.scores.shape[1] // 64)]
    by_chance = np.isclose(lowest_ids[:, None], others[..., None], rtol=0, atol=test.reference.rounding.most)
    return bool(np.log(np.maximum(by_chance.any(axis=2).mean(axis=1), 1e-3)).sum() < np.log(1e-3))


def _rank_as_token(test: SampleTest, ranking: Ranking) -> bool:
    return bool((ranking.steps.tokens < test.settings.top_k).all())
