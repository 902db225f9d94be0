"""Changes weights: a few steps of training with no data or loss of the user's, or a scramble."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..errors import NothingToCheck
from ..portable.framework import Framework, is_float
from ..portable.reachable import held_in, named_modules
from ..portable.values import tensors_in

# Each step moves each weight by this share of its tensor's size: plain in bfloat16, and safe.
_STEP = 0.02
_SMALLEST_SIZE = 0.05


def train(
    framework: Framework, model: Any, forward: Callable[[], Any], steps: int, *, gradients: bool
) -> None:
    """Steps along the gradient's sign, which needs no optimizer state, or else in random directions."""
    # Listed before any forward pass, as an optimizer would: a model may swap them as it runs.
    held = held_in(framework, named_modules(framework, model)).values()
    weights = _floats(framework, (item.tensor for item in held if item.trainable))
    if not weights:
        raise NothingToCheck("the model has no trainable parameters")
    for _ in range(steps):
        if gradients:
            directions = framework.gradients(weights, lambda: list(tensors_in(framework, forward()).values()))
            if all(direction is None for direction in directions):
                raise RuntimeError("no output has a gradient")
        else:
            forward()
            directions = [np.random.standard_normal(tuple(weight.shape)) for weight in weights]
        for weight, direction in zip(weights, directions):
            values = None if direction is None else framework.array(weight)
            if values is not None and values.size:
                step = _STEP * max(float(np.abs(values).mean(dtype=np.float64)), _SMALLEST_SIZE)
                framework.overwrite(weight, values - step * np.sign(np.nan_to_num(direction)), visibly=True)


def scramble(framework: Framework, model: Any) -> None:
    """Overwrite what a checkpoint should bring back: saved tensors, and whatever can be trained."""
    held = held_in(framework, named_modules(framework, model)).values()
    scramble_tensors(framework, (item.tensor for item in held if item.saved or item.trainable))


def scramble_tensors(framework: Framework, tensors: Iterable[Any]) -> None:
    for tensor in _floats(framework, tensors):
        values = framework.array(tensor)
        if values is not None:
            framework.overwrite(tensor, values * 1.25 + 0.05)


def _floats(framework: Framework, tensors: Iterable[Any]) -> list[Any]:
    return list({id(tensor): tensor for tensor in tensors if is_float(framework.dtype(tensor))}.values())
