"""Gives a model other weights: scrambled, or moved as a little training would."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.model import Model, Weight
from stillsame.core.values import same_leaf

# As in the torch back end: each step moves each weight by this share of its array's size.
_STEP = 0.02
_SMALLEST_SIZE = 0.05


def scramble(model: Model, weights: Iterable[Weight] | None = None) -> None:
    """By default, overwrite what a checkpoint should bring back."""
    chosen = [weight for weight in model.weights() if weight.saved] if weights is None else weights
    for weight in _floats(chosen):
        weight.put(model.engine.like(other(trees.values_of(weight.value).data), weight.value))


def other(value: Any) -> Any:
    return value * 1.25 + 0.05 if trees.is_array(value) and trees.is_float(value) else value


def take_step(model: Model, draws: np.random.Generator) -> None:
    for weight in _floats(weight for weight in model.weights() if weight.trainable):
        values = trees.values_of(weight.value).data
        size = _STEP * max(float(np.abs(values).mean()), _SMALLEST_SIZE)
        weight.put(model.engine.like(values + size * draws.choice((-1, 1), values.shape), weight.value))


def reseed(model: Model, seed: int) -> None:
    """These libraries keep their generators in the model, where no global seed reaches."""
    for weight in generators(model):
        weight.put(model.engine.reseeded(weight.value, seed))


def generators(model: Model) -> list[Weight]:
    return _once(weight for weight in model.weights() if weight.role == "generator")


def same_weights(a: Model, b: Model) -> bool:
    ours, theirs = (_floats(weight for weight in model.weights() if weight.saved) for model in (a, b))
    return len(ours) == len(theirs) > 0 and all(
        same_leaf(trees.values_of(x.value), trees.values_of(y.value))
        for x, y in zip(ours, theirs, strict=True)
    )


def _floats(weights: Iterable[Weight]) -> list[Weight]:
    return _once(weight for weight in weights if trees.is_float(weight.value) and 0 not in weight.value.shape)


def _once(weights: Iterable[Weight]) -> list[Weight]:
    return list(
        {id(weight if weight.holder is None else weight.holder): weight for weight in weights}.values()
    )
