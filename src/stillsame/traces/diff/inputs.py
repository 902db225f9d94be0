"""Two traces say something about the models only if they were made from the same inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from stillsame.core.values import Array, Leaf, unit_roundoff
from stillsame.errors import UsageError
from stillsame.traces.diff.pair import Recorded
from stillsame.wording import listing


class OtherInputs(UsageError):
    """The traces were made from different inputs."""


def require_same_inputs(a: Recorded, b: Recorded) -> tuple[bool, list[str]]:
    """Returns whether their layouts differ, and notes. Ports rename arguments, so those go by value."""

    def refuse(why: str) -> NoReturn:
        raise OtherInputs(
            f"The traces are not comparable, as they were made from different inputs: {why}. "
            f"Record the second on the inputs of the first, with --inputs {a.name}."
        )

    ours, theirs = a.batch.inputs, b.batch.inputs
    spare = {path: leaf for path, leaf in theirs.items() if path not in ours}
    rearranged, lone = False, []
    for path, leaf in ours.items():
        candidates = {path: theirs[path]} if path in theirs else spare
        fits = ((other, moved) for moved in (False, True) for other in candidates)
        found = next((fit for fit in fits if _same(leaf, theirs[fit[0]], moved=fit[1])), None)
        if found is not None:
            spare.pop(found[0], None)
            rearranged |= found[1]
        elif path in theirs:
            other = theirs[path]
            both = f"is {leaf} in {a.name} and {other} in {b.name}"
            refuse(f"{path} {'holds other values' if _look_alike(leaf, other) else both}")
        else:
            lone.append((a.name, path, leaf))
    lone += [(b.name, path, leaf) for path, leaf in spare.items()]
    for name, path, leaf in lone:
        if (isinstance(leaf, Array) and leaf.data.ndim) or len({side for side, _, _ in lone}) > 1:
            refuse(f"only {name} was given the values of {path} ({leaf})")
    options = listing(f"{path}={leaf}" for _, path, leaf in lone)
    notes = [f"Only {lone[0][0]} was given {options}."] if lone else []
    return rearranged, notes + ["The inputs are equal but for the order of their axes."] * rearranged


def channel_orders(axes: int) -> list[tuple[int, ...]]:
    """Channels moved from first to last, and from last to first."""
    return [(0, *range(2, axes), 1), (0, axes - 1, *range(1, axes - 1))] if axes > 2 else []


def _look_alike(a: Leaf, b: Leaf) -> bool:
    return isinstance(a, Array) and isinstance(b, Array) and a.data.ndim > 0 and a.data.shape == b.data.shape


def _same(a: Leaf, b: Leaf, *, moved: bool) -> bool:
    if not (isinstance(a, Array) and isinstance(b, Array)):
        return a == b
    cast = a.inexact and b.inexact and a.dtype != b.dtype
    unit = max(unit_roundoff(a.dtype), unit_roundoff(b.dtype)) if cast else 0.0
    smallest = (
        float(np.finfo(np.float16).smallest_subnormal) if cast and "float16" in (a.dtype, b.dtype) else 0
    )
    for x in _rearranged(a.data, b.data.shape) if moved else [a.data]:
        if x.shape == b.data.shape and (
            np.allclose(_widened(x), _widened(b.data), rtol=2 * unit, atol=smallest, equal_nan=True)
            if cast
            else np.array_equal(x, b.data, equal_nan=True)
        ):
            return True
    return False


def _widened(data: NDArray[Any]) -> NDArray[Any]:
    return data.astype(np.result_type(data, np.float64))


def _rearranged(data: NDArray[Any], shape: tuple[int, ...]) -> Iterator[NDArray[Any]]:
    yield from map(data.transpose, channel_orders(data.ndim))
    if data.ndim > 1 and data.shape != shape:  # time before batch
        yield data.swapaxes(0, 1)
