"""What a difference before or after the network does to the final answer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.comparison.predictions import effect_on_embeddings, effect_on_predictions
from stillsame.core.padding import Padding
from stillsame.core.values import Array, Tree

Tensors = Mapping[str, NDArray[Any]]
_MOST_RUNS = 4
_FINAL_OUTPUTS = ("logits", "sentence_embedding", "pooler_output")
_ARGUMENTS = {"ids": "input_ids", "token_type_ids": "token_type_ids"}


@dataclass(frozen=True)
class Network:
    run: Callable[[Tensors], Tree | None]
    """On one example, with whatever else it needs filled in. None if it does not take these inputs."""
    generates: bool = False
    prompt: Callable[[], Tensors | None] = lambda: None
    """One example for `generate()`, if that may be called."""

    def answer(self, given: Tensors) -> tuple[NDArray[Any], bool] | None:
        """One vector, and whether it holds the scores of classes or of the next token."""
        outputs = {
            path: leaf.data
            for path, leaf in (self.run(given) or {}).items()
            if isinstance(leaf, Array) and leaf.inexact and leaf.data.ndim > 1 and leaf.data.size
        }
        path = next((name for name in (*_FINAL_OUTPUTS, *outputs) if name in outputs), None)
        if path is None:
            return None
        values, scores = outputs[path][0].astype(np.float64), path in ("logits", "")
        if values.ndim == 1 or (values.ndim == 2 and scores and self.generates):
            return values.reshape(-1, values.shape[-1])[-1], scores
        # Texts of unequal length still give equal shapes.
        return (values.mean(0) if values.ndim == 2 else values.ravel()), False


def effect(network: Network | None, pairs: Iterable[tuple[Tensors, Tensors]]) -> dict[str, Any]:
    """Evidence from one network on what each side would give it, so that only this stage counts."""
    if network is None:
        return {}
    return effect_of((network.answer(a), network.answer(b)) for a, b in itertools.islice(pairs, _MOST_RUNS))


def effect_of(answers: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """From pairs of what `Network.answer` gives."""
    usable = [(a, b) for a, b in answers if a and b and a[0].shape == b[0].shape]
    if not usable:
        return {}
    (first, scores), _ = usable[0]
    x, y = (np.stack([p[side][0] for p in usable if p[0][0].shape == first.shape]) for side in (0, 1))
    predictions = scores and effect_on_predictions(Array(x, "float64"), Array(y, "float64"), Padding({}))
    return {"predictions": predictions} if predictions else effect_on_vectors(x, y)


def effect_on_vectors(a: NDArray[Any], b: NDArray[Any]) -> dict[str, Any]:
    if a.shape != b.shape:
        return {"effect": f"embeddings have {a.shape[-1]} values on one side and {b.shape[-1]} on the other"}
    if a.shape[-1] == 1:
        return {"effect": f"the score {a.flat[0]:.4g} becomes {b.flat[0]:.4g}"}
    cosine = effect_on_embeddings(Array(a, a.dtype.name), Array(b, b.dtype.name), Padding({}))
    ratio = float(np.linalg.norm(b) / (np.linalg.norm(a) or np.inf))
    if cosine and cosine["lowest"] > 0.9999 and abs(ratio - 1) > 0.01:
        return {
            "effect": f"the outputs point the same way, but the second side's are {ratio:.3g} times as long"
        }
    return {"cosine": cosine} if cosine else {}


def as_tokens(answer: Mapping[str, Any]) -> Tensors:
    return {name: np.array([answer[key]], np.int64) for key, name in _ARGUMENTS.items() if answer.get(key)}
