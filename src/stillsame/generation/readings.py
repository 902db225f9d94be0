"""Ways in which loops choose a token from the logits of another text or position."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from stillsame.core.capabilities.decoding import Tokens
from stillsame.generation.filters import Ranking
from stillsame.generation.reference import Reference
from stillsame.generation.sampling import Reading
from stillsame.generation.settings import Settings
from stillsame.generation.steps import Steps
from stillsame.generation.variants import Variant

_MOST_CANDIDATES = 128
_CANDIDATES_AT_ONCE = 8

_ReadOne = Callable[[Reference, Settings, Tokens], Steps | None]


def of_context(declared: Settings, prompt: Tokens) -> Iterator[Variant]:
    def variant(kind: str, message: str, fix: str, read: _ReadOne) -> Variant:
        return Variant(kind, message, fix, declared, _for_each(read), handicap=2.0)

    yield variant(
        "dropped-token",
        "the first new token is fed to the model but left out of the text",
        "Add the token that is chosen after the prompt to the result.",
        _first_dropped,
    )
    for index, which in enumerate(("the prompt's last token", "the first new token")):
        yield variant(
            "repeated-token",
            f"{which} is returned twice, though the model reads it once",
            "Add each token to the result once.",
            _returned_twice(len(prompt) + index),
        )
    yield variant(
        "repeated-token",
        "the model reads the prompt's last token twice",
        "Choose the first new token from the pass over the prompt, or leave the last token out of that pass.",
        _other_prompt(prompt + prompt[-1:]),
    )
    yield variant(
        "context-lost",
        "after the first step, the model reads only the newest token",
        "Pass the cache on from step to step, or feed the whole text.",
        _from_texts(lambda before: before if before == prompt else before[-1:]),
    )
    fix = "Choose each token from the logits at the text's last position."
    message = "every token is chosen from the logits that follow the prompt"
    yield variant("shifted-position", message, fix, _from_texts(lambda before: prompt))
    if len(prompt) > 1:
        message = "each token is chosen from the logits of one position too early"
        yield variant("shifted-position", message, fix, _one_too_early)
        message = "every token is chosen from the logits of the first position"
        yield variant("shifted-position", message, fix, _from_texts(lambda before: prompt[:1]))
        yield variant(
            "dropped-token",
            "the model never reads the prompt's last token",
            "Feed the whole prompt to the model.",
            _other_prompt(prompt[:-1]),
        )


def _for_each(read: _ReadOne) -> Reading:
    def reading(reference: Reference, settings: Settings, texts: Sequence[Tokens]) -> list[Steps] | None:
        found = []
        for text in texts:
            if (steps := read(reference, settings, text)) is None:
                return None
            found.append(steps)
        return found

    return reading


def _other_prompt(prompt: Tokens) -> _ReadOne:
    def read(reference: Reference, settings: Settings, text: Tokens) -> Steps:
        return reference.steps([reference.scorable(prompt + text[len(reference.prompt) :])], len(prompt))[0]

    return read


def _from_texts(instead: Callable[[Tokens], Tokens]) -> _ReadOne:
    def read(reference: Reference, settings: Settings, text: Tokens) -> Steps:
        start = len(reference.prompt)
        return Steps.of(
            text, start, reference.after([instead(text[:end]) for end in range(start, len(text))])
        )

    return read


def _one_too_early(reference: Reference, settings: Settings, text: Tokens) -> Steps:
    start = len(reference.prompt)
    return Steps.of(text, start, reference.rows([(text[:-2], len(text) - start)])[0])


def _returned_twice(index: int) -> _ReadOne:
    def read(reference: Reference, settings: Settings, text: Tokens) -> Steps | None:
        once = text[:index] + text[index + 1 :]
        if len(text) <= index or len(once) == len(reference.prompt):
            return reference.steps([text])[0]
        return reference.steps([once])[0] if text[index] == text[index - 1] else None

    return read


def _first_dropped(reference: Reference, settings: Settings, text: Tokens) -> Steps | None:
    """The missing token is unknown, so it is drawn from those that lead to the rest."""
    prompt, new = reference.prompt, text[len(reference.prompt) :]

    def log_probabilities(steps: Steps) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
        return Ranking(steps, settings).log_probability(settings, reference.rounding)

    opening = Ranking(Steps.of((*prompt, 0), len(prompt), reference.after([prompt])), settings)
    width = int(np.clip(opening.allowed(settings, reference.rounding, 1)[0], 1, _MOST_CANDIDATES))
    texts = [(*prompt, token, *new) for token in opening.best_ids(width)[0].tolist()]
    first_two = Steps.joined(reference.steps([text[: len(prompt) + 2] for text in texts]))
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
