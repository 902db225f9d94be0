"""What a difference before or after the network does to the final answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.comparison.predictions import effect_on_predictions
from stillsame.core.padding import Padding
from stillsame.core.values import Array

Tensors = Mapping[str, NDArray[Any]]
_MOST_RUNS = 4


@dataclass(frozen=True)
class FinalAnswer:
    values: NDArray[Any]
    """One vector: the scores of the classes or of the next token, or an embedding."""
    is_scores: bool


Network = Callable[[Tensors], FinalAnswer | None]
"""Runs on one example. None if it does not take these inputs."""


def effect(network: Network | None, pairs: Iterable[tuple[Tensors, Tensors]]) -> dict[str, Any]:
    """Evidence from one network on what each side would give it, so that only this stage counts."""
    if network is None:
        return {}
    answers = []
    for _, (ours, theirs) in zip(range(_MOST_RUNS), pairs, strict=False):
        a, b = network(ours), network(theirs)
        if a is not None and b is not None and a.values.shape == b.values.shape:
            answers.append((a, b))
    if not answers:
        return {}
    x, y = (np.stack([pair[side].values for pair in answers]).astype(np.float64) for side in (0, 1))
    if answers[0][0].is_scores:
        predictions = effect_on_predictions(Array(x, "float64"), Array(y, "float64"), Padding({}))
        if predictions is not None:
            return {"predictions": predictions}
    return effect_on_embeddings(x, y)


def effect_on_embeddings(a: NDArray[Any], b: NDArray[Any]) -> dict[str, Any]:
    if a.shape != b.shape:
        return {"effect": f"embeddings have {a.shape[-1]} values on one side and {b.shape[-1]} on the other"}
    lengths = np.linalg.norm(a, axis=-1), np.linalg.norm(b, axis=-1)
    if not (np.all(lengths[0] > 0) and np.all(lengths[1] > 0)):
        return {}
    cosine = float(((a * b).sum(-1) / (lengths[0] * lengths[1])).min())
    words = f"the cosine between the two sides' outputs is as low as {cosine:.4f}"
    ratio = float(np.median(lengths[1] / lengths[0]))
    if cosine > 0.9999 and abs(ratio - 1) > 0.01:
        words = f"the outputs point the same way, but the second side's are {ratio:.3g} times as long"
    return {"cosine": cosine, "effect": words}


def as_tokens(answer: Mapping[str, Any]) -> Tensors:
    return {name: np.array([answer[key]], np.int64) for key, name in _ARGUMENTS.items() if answer.get(key)}


_ARGUMENTS = {"ids": "input_ids", "token_type_ids": "token_type_ids"}
