"""Fits one array to another: by a line, or by putting its slices in another order."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Axes = tuple[int, ...]


def mean(values: Floats, over: Axes, where: Any = True) -> Floats:
    """The axes are kept. Zero where no value counts."""
    counts = np.broadcast_to(where, values.shape).sum(over, keepdims=True)
    return np.asarray(values.sum(over, keepdims=True, where=where) / np.maximum(counts, 1))


def factor(x: Floats, y: Floats, over: Axes, where: Any = True) -> Floats:
    """By least squares, what `x` is multiplied by to give `y`. One where `x` is zero."""
    squares, products = (mean(x * other, over, where) for other in (x, y))
    return np.asarray(np.divide(products, squares, out=np.ones_like(squares), where=squares > 0))


def line(x: Floats, y: Floats, over: Axes, where: Any = True) -> tuple[Floats, Floats]:
    """By least squares, the factor and the offset that make `y` of `x`."""
    middle_x, middle_y = mean(x, over, where), mean(y, over, where)
    scale = factor(x - middle_x, y - middle_y, over, where)
    return scale, middle_y - scale * middle_x


def matching_order(ours: NDArray[Any], theirs: NDArray[Any]) -> NDArray[np.intp]:
    """Along the last axis, the order that gives our numbers the ranks of theirs."""
    ranks = np.argsort(np.argsort(theirs, kind="stable"))
    return np.take_along_axis(np.argsort(ours, kind="stable"), ranks, -1)


def shortest(value: float, error: float) -> float:
    """The number with the fewest digits within that error: people write 1e-6, not 9.99998e-7."""
    candidates = (0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 7)))
    return next((short for short in candidates if abs(short - value) <= error), value)
