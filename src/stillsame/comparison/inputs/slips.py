"""Says how one input tensor was made otherwise than another, by fitting the usual preprocessing slips."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stillsame.core.fits import Floats, line
from stillsame.core.values import Array

_CHANNELS = (3, 1, 4)
_SAMPLES = 2
# As shares of the values' spread: what a cast to 16 bits leaves, and what two resizings do once blurred.
_EXACT = 5e-3
_ALIKE = 0.25
_BLUR = 8


class Slip(NamedTuple):
    kind: str
    words: str
    fix: str


@dataclass(frozen=True)
class Fit:
    """`y` is near `scale * x + shift` in each channel, once `x` has this order of axes and one is flipped."""

    order: tuple[int, ...]
    reshaped: bool
    flipped: int | None
    scale: Floats
    shift: Floats
    residual: float
    blurred: bool


def layouts(x: NDArray[Any], y: NDArray[Any]) -> Iterator[tuple[int, ...]]:
    """The orders of the axes of `x` that might be those of `y`. A batch axis stays first."""
    if x.ndim == y.ndim <= 4 and x.size == y.size:
        yield from (order for order in permutations(range(x.ndim)) if x.ndim < 4 or order[0] == 0)


def slips_between(a: Array, b: Array) -> list[Slip]:
    """Each says what `b` has that `a` has not."""
    other = Slip(
        "input-values", f"they are {a} in a and {b} in b", "Prepare the inputs the same way on both sides."
    )
    if not (a.inexact or b.inexact or "uint8" in (a.dtype, b.dtype)):
        return [other._replace(words=_other_ids(a.data, b.data))]
    x, y = (side.data.real.astype(np.float64) for side in (a, b))
    if x.ndim == y.ndim == 4 and len(x) == len(y):
        x, y = x[:_SAMPLES], y[:_SAMPLES]
    fit = _best(x, y, blurred=False)
    if (fit is None or fit.residual > _EXACT) and _channel_axis(y) is not None:
        sharp, fit = fit, _best(x, y, blurred=True)
        # Blurring takes out what resizing changes, and leaves a crop or another picture as far off as before.
        if fit and sharp and fit.residual > min(_ALIKE, sharp.residual / 2):
            fit = None
    if fit is not None and fit.residual <= (_ALIKE if fit.blurred else _EXACT):
        return list(_named(fit, x, y)) or [other._replace(words="they are slightly apart")]
    return [other._replace(words=f"their values lie {_ranges(x, y)}") if x.shape == y.shape else other]


def _best(x: Floats, y: Floats, *, blurred: bool) -> Fit | None:
    channel = _channel_axis(y)
    flips = [None] if channel is None else [None, channel, *_image_axes(y, channel)]
    best = None
    theirs = _by_channel(y, channel, blurred)
    for order in layouts(x, y):
        moved = x.transpose(order)
        for flipped in flips if moved.shape == y.shape else [None]:
            shaped = moved.reshape(y.shape) if flipped is None else np.flip(moved, flipped)
            fitted = _line(_by_channel(shaped, channel, blurred), theirs)
            fit = Fit(order, moved.shape != y.shape, flipped, *fitted, blurred)
            # The plainest comes first, and keeps its place unless another is clearly better.
            if best is None or (fit.residual < 0.8 * best.residual and best.residual > _EXACT / 100):
                best = fit
    return best


def _line(x: Floats, y: Floats) -> tuple[Floats, Floats, float]:
    """The scale and shift of each row, and the share of the spread that they leave."""
    scale, shift = line(x, y, (1,))
    left, whole = np.linalg.norm(y - scale * x - shift), np.linalg.norm(y - y.mean(axis=1, keepdims=True))
    fits = whole > 0 and x.shape[1] > 2 and np.isfinite(left)  # a line goes through any two points
    return scale[:, 0], shift[:, 0], float(left / whole) if fits else np.inf


def _channel_axis(x: Floats) -> int | None:
    axes = (x.ndim - 3, x.ndim - 1) if x.ndim in (3, 4) else ()
    fitting = (axis for size in _CHANNELS for axis in axes if x.shape[axis] == size)
    return next((axis for axis in fitting if x.ndim == 4 or x.shape[axis] == 3), None)


def _image_axes(x: Floats, channel: int) -> list[int]:
    return [axis for axis in range(x.ndim - 3, x.ndim) if axis != channel]


def _by_channel(x: Floats, channel: int | None, blurred: bool) -> Floats:
    if channel is None:
        return x.reshape(1, -1)
    for axis in _image_axes(x, channel) if blurred else ():
        step = max(1, min(_BLUR, x.shape[axis] // 4))
        x = (
            np.add.reduceat(x, range(0, x.shape[axis], step), axis).take(range(x.shape[axis] // step), axis)
            / step
        )
    return np.moveaxis(x, channel, 0).reshape(x.shape[channel], -1)


def _named(fit: Fit, x: Floats, y: Floats) -> Iterator[Slip]:
    channel, near = _channel_axis(y), 0.1 if fit.blurred else _EXACT
    if fit.reshaped:
        yield Slip(
            "input-layout", "b's were reshaped where they had to be transposed", "Transpose, not reshape."
        )
    elif fit.order != tuple(range(x.ndim)):
        words = f"b's have their axes in the order {list(fit.order)} of a's, which is a different layout"
        yield Slip("input-layout", words, "Give b's the order of axes that its model takes.")
    scale, shift, spread = fit.scale, fit.shift, near * float(y.std())
    plain = np.allclose(scale, 1, atol=near) and np.allclose(shift, 0, atol=spread)
    if fit.flipped is not None and fit.flipped == channel:
        fix = "Use one channel order on both sides. OpenCV reads BGR, and Pillow RGB."
        yield Slip("channel-order", "the channels are in reverse order, as BGR is to RGB", fix)
        # One normalisation after the swap gives the outer channels each other's mean and deviation.
        undone = np.allclose(scale * scale[::-1], 1, atol=near)
        plain = plain or (undone and np.allclose(shift, -scale * shift[::-1], atol=spread))
    elif fit.flipped is not None:
        yield Slip("input-layout", f"b's are mirrored along axis {fit.flipped}", "Take out the flip.")
    wide = next(
        (side for side, n in (("b", 255), ("a", 1 / 255)) if np.allclose(scale / n, 1, atol=near)), None
    )
    if wide:
        words = f"{wide} has pixel values from 0 to 255, and the other from 0 to 1"
        yield Slip("input-range", words, "Divide by 255 on both sides, or on neither.")
    elif not plain:
        mean, deviation = (_numbers(values) for values in (-shift / scale, 1 / scale))
        words = f"they have a different mean and deviation, as b = (a - {mean}) / {deviation}"
        words += f" (they lie {_ranges(x, y)})"
        yield Slip("input-normalisation", words, "Scale and normalise with the same numbers on both sides.")
    if fit.blurred:
        words = (
            "the picture is the same but for its fine detail, "
            "as after resizing with a different interpolation"
        )
        yield Slip(
            "interpolation", words, "Decode and resize with one library, filter and antialias setting."
        )


def _numbers(values: Floats) -> str:
    texts = [f"{round(value, 4) + 0.0:.3g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"


def _ranges(x: Floats, y: Floats) -> str:
    return " and ".join(f"from {v.min():.3g} to {v.max():.3g} in {side}" for v, side in ((x, "a"), (y, "b")))


def _other_ids(x: NDArray[Any], y: NDArray[Any]) -> str:
    x, y = x.ravel(), y.ravel()
    size = min(x.size, y.size)
    start = next(iter(np.flatnonzero(x[:size] != y[:size])), size)
    a, b = (side[start : start + 4].tolist() for side in (x, y))
    return f"a has {x.size} ids and b {y.size}; from position {start} they are {a} in a and {b} in b"
