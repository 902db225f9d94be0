"""Ways in which loops depart from their settings, or choose tokens from the wrong logits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stillsame.core.capabilities.decoding import Tokens
from stillsame.generation.filters import Ranking
from stillsame.generation.reference import DecodingSteps, ReferenceModel
from stillsame.generation.sampling import Scoring, as_written
from stillsame.generation.settings import FILTERS, OFF, DecodingSettings

# A value picked to fit the texts has to beat a plain slip by this much log-likelihood.
_FITTED = 4.0
_TEMPERATURE_RATIOS = (0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.1, 1.25, 1.4, 1.6, 2, 2.5, 4, 10, 100)
_PENALTIES = (1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2)
_PENALTY_FORMS = {
    "unsigned": (
        "the repetition penalty divides negative logits too, which makes those tokens more likely",
        "Divide positive logits by the penalty, and multiply negative ones.",
    ),
    "new-only": (
        "the repetition penalty leaves out the prompt's tokens",
        "Penalise the tokens of the prompt as well as the new ones.",
    ),
    "each-time": (
        "the repetition penalty is applied once for each time that a token has come",
        "Apply it once to each token that is in the text.",
    ),
}

_MOST_CANDIDATES = 128
_CANDIDATES_AT_ONCE = 8

_ScoreOne = Callable[[ReferenceModel, DecodingSettings, Tokens], DecodingSteps | None]


@dataclass(frozen=True)
class Hypothesis:
    kind: str
    message: str
    fix: str
    settings: DecodingSettings
    scoring: Scoring = as_written
    prior_cost: float = 0.0

    def changes(self, declared: DecodingSettings) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self.settings).items() if value != getattr(declared, name)
        }


def of_settings(declared: DecodingSettings, ranking: Ranking) -> Iterator[Hypothesis]:
    """The plainest come first. `ranking` is of the texts that are to be explained."""
    yield from _boundaries(declared)
    yield from _orders(declared)
    for name in declared.active():
        value = getattr(declared, name)
        shown = name if isinstance(value, tuple) else f"{name}={value:g}"
        yield Hypothesis(
            "setting-ignored",
            f"{shown} has no effect",
            f"Apply {name} before each token is chosen.",
            replace(declared, **{name: getattr(OFF, name)}),
        )
    yield from _temperatures(declared)
    yield from _penalties(declared)
    if not declared.greedy:
        yield from _other_cuts(declared, ranking)


def _boundaries(declared: DecodingSettings) -> Iterator[Hypothesis]:
    if "top_k" in declared.active():
        for k in (k for k in (declared.top_k - 1, declared.top_k + 1) if k):
            yield Hypothesis(
                "filter-boundary",
                f"top_k keeps {k} tokens, not {declared.top_k}",
                "Keep the tokens whose logit is at least the k-th largest.",
                replace(declared, top_k=k),
            )
    if "top_p" in declared.active():
        fix = "Keep each token while the probability of all better ones is below top_p."
        message = f"top_p leaves out the token that takes the total past {declared.top_p:g}"
        yield Hypothesis("filter-boundary", message, fix, replace(declared, top_p_edge=-1))
        message = f"top_p keeps one more token after the total has passed {declared.top_p:g}"
        yield Hypothesis("filter-boundary", message, fix, replace(declared, top_p_edge=1))


def _orders(declared: DecodingSettings) -> Iterator[Hypothesis]:
    # No other pair is changed by a swap: temperature keeps the ranks, and the ratios outlast a cut.
    pairs = (("temperature", "top_p"), ("temperature", "min_p"), ("top_k", "top_p"), ("top_p", "min_p"))
    active = [name for name in FILTERS if name in declared.active()]
    seen: set[tuple[tuple[str, str], ...]] = {()}
    for order in itertools.permutations(active):
        swapped = tuple((a, b) for a, b in pairs if {a, b} <= set(order) and order.index(a) > order.index(b))
        if swapped not in seen:
            seen.add(swapped)
            yield Hypothesis(
                "filter-order",
                ", and ".join(f"{b} is applied before {a}" for a, b in swapped),
                f"Apply them in the order {', '.join(active)}, each to what the one before leaves.",
                replace(declared, order=order),
                prior_cost=len(swapped) - 1,
            )


def _temperatures(declared: DecodingSettings) -> Iterator[Hypothesis]:
    own = declared.temperature
    if declared.greedy:
        for cut in ({"top_k": 0, "top_p": 1.0}, {"top_k": declared.top_k, "top_p": declared.top_p}):
            yield Hypothesis(
                "temperature",
                "the loop samples, though the settings ask for greedy decoding",
                "Take the most likely token, or declare the temperature that the loop uses.",
                replace(declared, temperature=1.0, top_k=int(cut["top_k"]), top_p=cut["top_p"]),
                prior_cost=_FITTED,
            )
        return
    yield Hypothesis(
        "temperature",
        "the loop always takes the most likely token, though the settings ask for sampling",
        "Turn sampling on in the loop, or declare temperature=0.",
        replace(declared, temperature=0.0),
    )
    fix = "Divide the logits by the temperature, once, before the filters."
    if own != 1:
        for value, how in (
            (own**2, "the temperature is applied twice"),
            (1 / own, "logits are multiplied by it"),
        ):
            message = f"the temperature is {value:.3g} in effect, not {own:g}, as if {how}"
            yield Hypothesis("temperature", message, fix, replace(declared, temperature=value))
    for ratio in _TEMPERATURE_RATIOS:
        yield at_temperature(declared, own * ratio)


def at_temperature(declared: DecodingSettings, value: float) -> Hypothesis:
    value = float(f"{value:.2g}")
    flat = value >= declared.temperature * _TEMPERATURE_RATIOS[-2]
    return Hypothesis(
        "temperature",
        "the allowed tokens come about equally often, as if softmax were applied twice"
        if flat
        else f"the temperature is about {value:g} in effect, not {declared.temperature:g}",
        "Divide the logits by the temperature, once, and sample from their softmax.",
        replace(declared, temperature=value),
        prior_cost=_FITTED,
    )


def _penalties(declared: DecodingSettings) -> Iterator[Hypothesis]:
    own = declared.repetition_penalty
    if own != 1:
        for form, (message, fix) in _PENALTY_FORMS.items():
            changes: dict[str, Any] = {"penalty_form": form}
            yield Hypothesis("repetition-penalty", message, fix, replace(declared, **changes))
    for value in (value for value in _PENALTIES if value != own):
        yield _undeclared(declared, "repetition_penalty", value)
    for size in (size for size in (2, 3) if size != declared.no_repeat_ngram_size):
        yield _undeclared(declared, "no_repeat_ngram_size", size)


def _other_cuts(declared: DecodingSettings, ranking: Ranking) -> Iterator[Hypothesis]:
    """The tightest value of each filter that lets all the tokens through."""
    if not np.isfinite(ranking.chosen).all():
        return
    deepest = int(ranking.rank.max()) + 1
    # The last few ranks are seldom drawn, and people pick round numbers.
    for k in dict.fromkeys((-(-deepest // 10) * 10, deepest) if deepest > 15 else (deepest,)):
        if k != declared.top_k:
            yield _undeclared(declared, "top_k", k)
    size = np.maximum(ranking.allowed(replace(declared, top_p=1.0, min_p=0.0)), ranking.rank + 1)
    above = ranking.mass_above(size, 1 / declared.temperature)[np.arange(len(size)), ranking.rank]
    if (p := float(np.floor(above.max() * 100 + 1) / 100)) < 1 and p != declared.top_p:
        yield _undeclared(declared, "top_p", p)
    ratio = np.exp(float((ranking.chosen - ranking.descending[:, 0]).min()) / declared.temperature)
    if (least := float(np.floor(ratio * 100) / 100)) > 0 and least != declared.min_p:
        yield _undeclared(declared, "min_p", least)


def _undeclared(declared: DecodingSettings, name: str, value: Any) -> Hypothesis:
    own = getattr(declared, name)
    promised = "which the settings do not ask for" if own == getattr(OFF, name) else f"not {own:g}"
    return Hypothesis(
        "other-setting",
        f"the loop acts as with {name}={value:g}, {promised}",
        f"Look for a default for {name} in the loop or its engine. If it is meant, declare it.",
        replace(declared, **{name: value}),
        prior_cost=_FITTED,
    )


def of_context(declared: DecodingSettings, prompt: Tokens) -> Iterator[Hypothesis]:
    """The loop chooses a token from the logits of another text or position."""

    def hypothesis(kind: str, message: str, fix: str, read: _ScoreOne) -> Hypothesis:
        return Hypothesis(kind, message, fix, declared, _for_each(read), prior_cost=2.0)

    yield hypothesis(
        "dropped-token",
        "the first new token is fed to the model but left out of the text",
        "Add the token that is chosen after the prompt to the result.",
        _first_dropped,
    )
    for index, which in enumerate(("the prompt's last token", "the first new token")):
        yield hypothesis(
            "repeated-token",
            f"{which} is returned twice, though the model reads it once",
            "Add each token to the result once.",
            _returned_twice(len(prompt) + index),
        )
    yield hypothesis(
        "repeated-token",
        "the model reads the prompt's last token twice",
        "Choose the first new token from the pass over the prompt, or leave the last token out of that pass.",
        _other_prompt(prompt + prompt[-1:]),
    )
    yield hypothesis(
        "context-lost",
        "after the first step, the model reads only the newest token",
        "Pass the cache on from step to step, or feed the whole text.",
        _from_texts(lambda before: before if before == prompt else before[-1:]),
    )
    fix = "Choose each token from the logits at the text's last position."
    message = "every token is chosen from the logits that follow the prompt"
    yield hypothesis("shifted-position", message, fix, _from_texts(lambda before: prompt))
    if len(prompt) > 1:
        message = "each token is chosen from the logits of one position too early"
        yield hypothesis("shifted-position", message, fix, _one_too_early)
        message = "every token is chosen from the logits of the first position"
        yield hypothesis("shifted-position", message, fix, _from_texts(lambda before: prompt[:1]))
        yield hypothesis(
            "dropped-token",
            "the model never reads the prompt's last token",
            "Feed the whole prompt to the model.",
            _other_prompt(prompt[:-1]),
        )


def _for_each(read: _ScoreOne) -> Scoring:
    def scoring(
        reference: ReferenceModel, settings: DecodingSettings, texts: Sequence[Tokens]
    ) -> list[DecodingSteps] | None:
        found = []
        for text in texts:
            if (steps := read(reference, settings, text)) is None:
                return None
            found.append(steps)
        return found

    return scoring


def _other_prompt(prompt: Tokens) -> _ScoreOne:
    def read(reference: ReferenceModel, settings: DecodingSettings, text: Tokens) -> DecodingSteps:
        return reference.steps([reference.scorable(prompt + text[len(reference.prompt) :])], len(prompt))[0]

    return read


def _from_texts(instead: Callable[[Tokens], Tokens]) -> _ScoreOne:
    def read(reference: ReferenceModel, settings: DecodingSettings, text: Tokens) -> DecodingSteps:
        start = len(reference.prompt)
        return DecodingSteps.of(
            text, start, reference.after([instead(text[:end]) for end in range(start, len(text))])
        )

    return read


def _one_too_early(reference: ReferenceModel, settings: DecodingSettings, text: Tokens) -> DecodingSteps:
    start = len(reference.prompt)
    return DecodingSteps.of(text, start, reference.rows([(text[:-2], len(text) - start)])[0])


def _returned_twice(index: int) -> _ScoreOne:
    def read(reference: ReferenceModel, settings: DecodingSettings, text: Tokens) -> DecodingSteps | None:
        once = text[:index] + text[index + 1 :]
        if len(text) <= index or len(once) == len(reference.prompt):
            return reference.steps([text])[0]
        return reference.steps([once])[0] if text[index] == text[index - 1] else None

    return read


def _first_dropped(
    reference: ReferenceModel, settings: DecodingSettings, text: Tokens
) -> DecodingSteps | None:
    """The missing token is unknown, so it is drawn from those that lead to the rest."""
    prompt, new = reference.prompt, text[len(reference.prompt) :]

    def log_probabilities(steps: DecodingSteps) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
        return Ranking(steps, settings).log_probability(settings, reference.rounding)

    opening = Ranking(DecodingSteps.of((*prompt, 0), len(prompt), reference.after([prompt])), settings)
    width = int(np.clip(opening.allowed(settings, reference.rounding, 1)[0], 1, _MOST_CANDIDATES))
    texts = [(*prompt, token, *new) for token in opening.best_ids(width)[0].tolist()]
    first_two = DecodingSteps.joined(reference.steps([text[: len(prompt) + 2] for text in texts]))
    promise = log_probabilities(first_two).reshape(-1, 2).sum(axis=1)
    order = [index for index in np.argsort(-promise) if np.isfinite(promise[index])]
    for start in range(0, len(order), _CANDIDATES_AT_ONCE):
        group = [reference.scorable(texts[index]) for index in order[start : start + _CANDIDATES_AT_ONCE]]
        read = reference.steps(group)
        fits = np.array([log_probabilities(steps).sum() for steps in read])
        if np.isfinite(total := np.logaddexp.reduce(fits)):
            # The likeliest would make the text look colder than it is.
            index = np.random.default_rng(list(text)).choice(len(fits), p=np.exp(fits - total))
            return replace(read[index], hidden_cost=float(total - fits[index]))
    return None
