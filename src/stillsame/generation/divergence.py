"""Finds the module at which a loop's step and the full pass part."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stillsame.core.capabilities.decoding import Layer


class Divergence(NamedTuple):
    layer: Layer
    counts: tuple[int, int, int] | None = None
    """If it was given other whole numbers: the argument, its last value, and the full pass's."""


def first_divergence(
    stepped: list[Layer], full: list[Layer], row: int, rows: int, limit: float
) -> Divergence | None:
    """`limit` is the relative gap that rounding explains."""

    def differ(a: NDArray[Any], b: NDArray[Any]) -> bool:
        if (pair := _last_position(a, b, row, rows)) is None:
            return False
        a, b = (np.nan_to_num(side.astype(np.float64), posinf=1e30, neginf=-1e30) for side in pair)
        return bool(np.linalg.norm(a - b) > limit * np.linalg.norm(b))

    waiting: dict[str, list[Layer]] = {}
    for layer in full:
        waiting.setdefault(layer.path, []).append(layer)
    for layer in stepped:
        if not waiting.get(layer.path) or not differ(
            layer.output, (twin := waiting[layer.path].pop(0)).output
        ):
            continue
        arguments = list(zip(layer.given, twin.given, strict=False))
        for index, (a, b) in enumerate(arguments):
            pair = _last_position(a, b, row, rows) if a.dtype.kind == b.dtype.kind == "i" else None
            if pair is not None and pair[0].flat[-1] != pair[1].flat[-1]:
                return Divergence(layer, (index, int(pair[0].flat[-1]), int(pair[1].flat[-1])))
        # If its input was off already, the code that called it is to blame.
        if arguments and arguments[0][0].dtype.kind == "f" and differ(*arguments[0]):
            return Divergence(next((other for other in stepped if other.path == layer.parent), layer))
        return Divergence(layer)
    return None


def _last_position(
    a: NDArray[Any], b: NDArray[Any], row: int, rows: int
) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The parts that both have: along each axis, the end of the longer."""
    if a.ndim != b.ndim or not a.size or not b.size:
        return None
    if rows > 1 and a.ndim > 1 and len(a) == rows and len(b) == 1:
        a = a[row : row + 1]
    ends = tuple(slice(-min(sizes), None) for sizes in zip(a.shape, b.shape, strict=True))
    return np.asarray(a[ends]), np.asarray(b[ends])
