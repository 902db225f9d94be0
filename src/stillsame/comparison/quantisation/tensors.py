"""Is this tensor that one, quantised? The quantiser's own step decides."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from stillsame.core.capabilities.quantisation import Floats, QuantisedTensor
from stillsame.core.values import unit_roundoff

# Dividing by the scale, storing it and multiplying by it each round once.
_ROUNDINGS = 4
# A folded weight is a sum, so its rounding goes by the largest value and not by its own.
_FOLDING = 16 * unit_roundoff("float32")
# A quantiser that searches for its scales clips a few values to gain on the rest.
_MOST_CLIPPED = 0.01
# A reduced range and scales that are powers of two each leave up to half of the levels unused.
_SPARE_RANGE = 8
_SIGMAS = 6
_BLOCK = 2**18


@dataclass(frozen=True)
class Fit:
    fits: bool
    error: float
    """The relative distance from the source."""
    beyond: int
    """How many values are further from the source's than the quantiser puts them."""
    size: int
    most_steps: float


def fit(source: Floats, quantised: QuantisedTensor) -> Fit:
    """`source` has the shape and layout of the quantised values."""
    values = quantised.values
    centre = values if quantised.centre is None else quantised.centre
    arrays = np.atleast_1d(source, values, centre, np.broadcast_to(quantised.step, values.shape))
    peak = float(np.abs(source).max(initial=0, where=np.isfinite(source)))
    floor = _FOLDING * peak
    # Else a coarse scale would excuse anything. Quantisers give a row of zeros the scale 1.
    widest = math.inf if quantised.bits is None else _SPARE_RANGE * 2 * peak / 2**quantised.bits
    rounding, reach = _ROUNDINGS * unit_roundoff(quantised.dtype), 0.501 if quantised.nearest else 1.0
    beyond, most, sums = 0, 0.0, np.zeros(3)
    rows = max(1, _BLOCK * len(arrays[0]) // max(values.size, 1))
    for start in range(0, len(arrays[0]), rows):
        x, y, middle, step = (array[start : start + rows].astype(np.float64).ravel() for array in arrays)
        with np.errstate(all="ignore"):
            distance, step = np.abs(x - middle), np.minimum(np.abs(step), widest)
            far = ~(distance <= reach * step + rounding * np.abs(x) + floor)
            most = max(most, float(np.nan_to_num(distance / step, posinf=0)[far].max(initial=0)))
            sums += x.dot(x), (y - x).dot(y - x), (y - x).dot(x)
        beyond += int(far.sum())
    squares, errors, along = map(float, sums)
    error = math.sqrt(errors / squares) if squares else math.sqrt(errors)
    fits = not beyond
    if not quantised.nearest and squares:
        # Rounding shrinks a tensor by about its squared error. A wrong scale moves it further.
        unscaled = abs(along / squares) <= 2 * error**2 + _SIGMAS * error / math.sqrt(values.size) + rounding
        due = np.sqrt(np.mean(np.square(quantised.step, dtype=np.float64)) * values.size)
        fits = bool(beyond <= _MOST_CLIPPED * values.size and unscaled and math.sqrt(errors) <= due / 2)
    return Fit(fits, error, beyond, values.size, most)


def misfit_in_words(source: Floats, quantised: QuantisedTensor) -> str:
    """How far off a tensor is that does not fit, and any wrong scale or zero point that explains it."""
    found = fit(source, quantised)
    words = (
        f"{found.beyond:,} of {found.size:,} values are further off than {quantised.scheme} rounding "
        f"puts them, by up to {found.most_steps:.3g} steps"
    )
    x, y = (array.astype(np.float64) for array in (source, quantised.values))
    step = np.broadcast_to(quantised.step, y.shape)

    def fits_roughly(guess: Floats) -> bool:
        return bool((np.abs(guess - y) <= np.abs(step)).all())

    with np.errstate(all="ignore"):
        factor, shift = (x * y).sum() / (x * x).sum(), np.round(np.nanmedian((y - x) / step))
        if abs(shift) >= 1 and fits_roughly(x + shift * step):
            return f"{words}; all are shifted by {shift:g} steps, as by a wrong zero point"
        if abs(factor - 1) > found.error / 4 and fits_roughly(factor * x):
            return f"{words}; all are {factor:.4g} times as large, as with a wrong scale"
    return words
