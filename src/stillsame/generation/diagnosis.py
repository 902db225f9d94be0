"""Names the way in which rejected texts came about, and tries that account on new texts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stillsame.core.capabilities.decoding import Tokens
from stillsame.errors import StepFailed
from stillsame.generation import mistaken_indices, readings, symptoms, variants
from stillsame.generation.filters import Ranking, ranking_key
from stillsame.generation.reference import Reference
from stillsame.generation.sampling import SampleTest, as_written, hear
from stillsame.generation.steps import Steps
from stillsame.generation.texts import Source
from stillsame.generation.variants import Variant
from stillsame.generation.words import finding
from stillsame.report import Finding
from stillsame.wording import count

_MOST_VALUES = 2**22
_MOST_TRIED = 3
# An account that needs passes of its own is given up when it is this far behind after two texts.
_HOPELESS = 8.0
# New texts confirm a variant if they make it this many times as likely as the settings.
_CONFIRMING_ODDS = 20


class _Scale:
    """Weighs variants on some texts."""

    def __init__(self, reference: Reference, texts: Sequence[Tokens]) -> None:
        self._reference, self._texts = reference, texts
        self._rankings: dict[tuple[object, ...], Ranking | None] = {}

    def ranking(self, variant: Variant) -> Ranking | None:
        key = (variant.reading, *ranking_key(variant.settings))
        if key not in self._rankings:
            try:
                read = variant.reading(self._reference, variant.settings, self._texts)
            except StepFailed:  # such as a text that one more token makes too long
                read = None
            self._rankings[key] = Ranking(Steps.joined(read), variant.settings) if read else None
        return self._rankings[key]

    def weight(self, variant: Variant) -> float:
        if (ranking := self.ranking(variant)) is None:
            return -math.inf
        fit = ranking.log_probability(variant.settings, self._reference.rounding).sum()
        return float(fit) + ranking.steps.hidden_cost - variant.handicap


def diagnose(hearing: SampleTest, source: Source, budget: int) -> Finding:
    reference, declared = hearing.reference, hearing.settings
    symptom = symptoms.of(hearing)
    if mistake := mistaken_indices.found(hearing, source, symptom):
        return mistake
    more = [] if declared.greedy else list(source.rounds(budget // 4, budget, hearing.texts))[1:]
    texts = _to_explain(hearing, [text for group in more for text in group])
    promised = Variant("", "", "", declared)
    for variant in _ranked(reference, promised, texts)[:_MOST_TRIED]:
        retrial = hear(reference, source, variant.settings, budget // 2, [], variant.reading)
        if not retrial.rejected:
            scale = _Scale(reference, _some(reference, retrial.texts))
            gain = math.inf if (old := scale.weight(promised)) == -math.inf else scale.weight(variant) - old
            confirmed = gain + variant.handicap >= math.log(_CONFIRMING_ODDS)
            return _named(hearing, symptom, variant, retrial.tokens, confirmed=confirmed)
    return symptom


def _to_explain(hearing: SampleTest, more: list[Tokens]) -> list[Tokens]:
    """Those with an impossible token come first."""
    starts = [item.text for item in hearing.impossible]
    texts = sorted(hearing.texts + more, key=lambda text: not any(text[: len(s)] == s for s in starts))
    return _some(hearing.reference, list(dict.fromkeys(texts)) if hearing.settings.greedy else texts)


def _some(reference: Reference, texts: list[Tokens]) -> list[Tokens]:
    texts = [text for text in texts if len(text) > len(reference.prompt)]
    sizes = np.cumsum([(len(text) - len(reference.prompt)) * reference.vocabulary for text in texts])
    return texts[: max(2, int(np.searchsorted(sizes, _MOST_VALUES)))]


def _ranked(reference: Reference, promised: Variant, texts: list[Tokens]) -> list[Variant]:
    """The variants that explain the texts better than the settings do, best first."""
    declared, few, every = promised.settings, _Scale(reference, texts[:2]), _Scale(reference, texts)
    ranking = every.ranking(promised)
    assert ranking is not None
    candidates = [*variants.of_settings(declared, ranking), *readings.of_context(declared, reference.prompt)]
    early = {variant: few.weight(variant) for variant in candidates}
    bar = max(early.values()) - _HOPELESS
    weights = {
        variant: every.weight(variant)
        for variant, weight in early.items()
        if weight > -math.inf and (variant.reading is as_written or weight > bar)
    }
    best = max(weights, key=weights.__getitem__, default=promised)
    if best.handicap and best.changes(declared).keys() == {"temperature"} and not declared.greedy:
        finer = (
            variants.at_temperature(declared, best.settings.temperature * r) for r in (0.9, 0.95, 1.05, 1.1)
        )
        weights.update((variant, every.weight(variant)) for variant in finer)
    floor = every.weight(promised)
    ranked = sorted((v for v in weights if weights[v] > floor), key=lambda variant: -weights[variant])
    # One of each sort: if the best temperature does not fit, the second best will not.
    sorts = {(v.reading, *v.changes(declared), v.kind): v for v in reversed(ranked)}
    return [variant for variant in ranked if variant in sorts.values()]


def _named(
    hearing: SampleTest, symptom: Finding, variant: Variant, tokens: int, *, confirmed: bool
) -> Finding:
    changes = variant.changes(hearing.settings)
    proof = f"scored in this way, all {count(tokens, 'token')} of further calls fit"
    if not confirmed:
        proof += ", but they also fit the settings"
    evidence = {
        **symptom.evidence,
        "proof": f"{proof}. As declared, {symptom.message}",
        **({"fits": changes} if changes else {}),
    }
    named = finding(hearing.reference, variant.kind, variant.message, variant.fix, evidence)
    return replace(named, confirmed=confirmed)
