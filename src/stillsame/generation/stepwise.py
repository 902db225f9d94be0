"""Holds the logits that a loop got, step by step, against those of a full pass."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stillsame.core.capabilities.decoding import Logits, Tokens, Watched
from stillsame.generation.reference import Reference, errors, gap

_TELLING_TOKENS = 64


class Comparison(NamedTuple):
    watched: Watched
    text: Tokens
    gap: float
    """At the first step that is off, or else the largest."""
    step: int | None = None
    """The first that is off, from 0."""
    in_pass: int = 0
    row: int = 0


def compared(reference: Reference, watched: Watched, text: Tokens) -> Comparison | None:
    """None if the loop does not call the model for each token, so that its steps cannot be seen.

    Loops prefill in pieces, batch, guide and speculate, so each step may match any pass and position.
    """
    start = len(reference.prompt)
    passes = [found for found in watched.passes if found.logits.shape[-1] == reference.vocabulary]
    if not watched.complete:
        text = text[: start + max(0, len(passes) - start) // 2]
    if len(text) == start or len(passes) < len(text) - start or len(passes) < len(watched.passes):
        return None
    seen = [row for found in passes for row in found.logits.reshape(-1, reference.vocabulary)]
    largest = 0.0
    for step, expected in enumerate(reference.steps([text])[0].logits):
        size = gap(_nearest(seen, expected), expected)
        if size > reference.rounding.most:
            reference.measure(text[: start + step + 1])
        if size > reference.rounding.most:
            index = _pass_of(watched, start, step)
            gaps = [gap(row[-1], expected) for row in passes[index].logits]
            return Comparison(watched, text, min(gaps), step, index, int(np.argmin(gaps)))
        largest = max(largest, size)
    return Comparison(watched, text, largest)


def _nearest(seen: list[Logits], expected: Logits) -> Logits:
    best = np.argpartition(-expected, min(_TELLING_TOKENS, len(expected)) - 1)[:_TELLING_TOKENS]
    distances = np.nanmax(np.abs(errors(np.stack([row[best] for row in seen]), expected[best][None])), axis=1)
    return seen[int(distances.argmin())]


def _pass_of(watched: Watched, start: int, step: int) -> int:
    """The pass that should have given this step's logits: one a step, from the one that ends the prompt."""
    fed = 0
    for index, found in enumerate(watched.passes):
        fed += len(found.ids[0]) if found.ids else start
        if fed >= start:
            return min(index + step, len(watched.passes) - 1)
    return min(step, len(watched.passes) - 1)
