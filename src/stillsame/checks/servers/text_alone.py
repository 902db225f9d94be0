"""Judges a server that gives no log-probabilities, by the tokens that it chooses and draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stillsame.checks.servers.by_twin import ANY_PRECISION, Served
from stillsame.checks.servers.prompts import Written
from stillsame.comparison.result import Result
from stillsame.core.precision import precision_named
from stillsame.generation.choices import Choices
from stillsame.generation.filters import Ranking
from stillsame.generation.reference import DecodingSteps, LogitRounding
from stillsame.generation.scoring import Scored, Scorer
from stillsame.generation.sequential_test import SequentialTest
from stillsame.generation.settings import DecodingSettings
from stillsame.report import Finding
from stillsame.wording import count

_GREEDY = DecodingSettings(temperature=0)
# Only draws among the best few are judged, so a top-k that the server applies unasked does no harm.
_AMONG_THE_BEST = DecodingSettings(top_k=8)


def _steps(scored: Scored) -> DecodingSteps:
    ends = np.cumsum([len(text) - start for text, start in scored.texts])[:-1]
    parts = zip(scored.texts, np.split(scored.logits, ends), strict=True)
    return DecodingSteps.joined([DecodingSteps.of(text, start, logits) for (text, start), logits in parts])


def judge_choices(scorer: Scorer, written: Sequence[Written], served: Served) -> tuple[Result, float]:
    """Of greedy texts. With the typical error of a logit, as far as it is known."""
    scored = Scored(scorer, [one.text for one in written])
    choices = Choices(steps := _steps(scored), _GREEDY, scored)
    changed = int((steps.logits.argmax(axis=1) != steps.tokens).sum())
    quantised = any(precision_named(name).quantised for name in served.precisions)
    if not changed and not quantised:
        return Result("rounding", f"all {count(len(steps), 'greedy token')} are the model's own choices"), 0.0
    for precision in served.precisions or ANY_PRECISION:
        noise = choices.noise(precision)
        if fits := choices.fit(noise):
            break
    effect = {"effect": choices.in_words()}
    if changed and (slip := choices.slip(noise, "outputs", served.names)):
        return Result("differs", findings=[replace(slip, evidence={**effect, **slip.evidence})]), noise
    if not fits:
        message = f"{served.name} chooses tokens that are further from the model's than {precision} explains"
        fix = f"See that {served.name} has loaded this model, and applies no penalty unless it is asked to."
        evidence = {**effect, "when": "in the network"}
        finding = Finding(
            check="outputs", kind="unexplained", where=None, message=message, evidence=evidence, fix=fix
        )
        return Result("differs", findings=[finding]), noise
    if quantised:
        return Result("differs", findings=[served.quantisation(precision, effect)]), noise
    if served.precisions or precision == "float32":
        return Result("rounding", choices.in_words()), noise
    return served.needs_precision(choices.in_words(), precision), noise


def judge_draws(scorer: Scorer, written: Sequence[Written], served: Served, noise: float) -> Result:
    """Of texts that were drawn at temperature 1, by the sequential test."""
    if not written:
        return Result("inconclusive", "no sampled text could be read as the model's tokens")
    steps = _steps(Scored(scorer, [one.text for one in written]))
    test = SequentialTest(_AMONG_THE_BEST, steps.logits.shape[1], 0)
    for piece in steps.pieces():
        test.add(Ranking(piece, _AMONG_THE_BEST), LogitRounding(0.0, 2 * noise))
    drawn = count(test.judged, "sampled token")
    if not test.rejects():
        return Result("rounding", f"{drawn} fit the model's probabilities")
    finding = Finding(
        check="generation",
        kind="distribution",
        where=None,
        message=f"at temperature 1, the {drawn} of {served.name} do not fit the model's probabilities",
        evidence={"when": "in decoding"},
        fix=f"See that {served.name} follows the temperature, top_p and seed of a request.",
    )
    return Result("differs", findings=[finding])
