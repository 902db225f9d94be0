"""Tells what a cast does to values from any other change."""

from __future__ import annotations

import numpy as np

from stillsame.core.tensors import LazyTensor, Values
from stillsame.core.values import NARROW_DTYPES

# The bits of precision, and the exponent of the smallest normal number.
_FORMATS = {
    "float64": (53, -1022),
    "float32": (24, -126),
    "float16": (11, -14),
    "bfloat16": (8, -126),
    "float8_e4m3fn": (4, -6),
    "float8_e4m3fnuz": (4, -7),
    "float8_e5m2": (3, -14),
    "float8_e5m2fnuz": (3, -15),
}


def may_be_cast(a: LazyTensor, b: LazyTensor) -> bool:
    return a.dtype != b.dtype and {a.dtype, b.dtype} <= _FORMATS.keys()


def within_cast(x: Values, y: Values, dtype_x: str, dtype_y: str) -> bool:
    """Some number rounds to each finite pair: one is a cast of the other, or both are casts of a third."""
    return bool((np.abs(x - y) <= _half_step(x, dtype_x) + _half_step(y, dtype_y)).all())


def _half_step(values: Values, dtype: str) -> Values:
    """Half the distance to the next larger number of that dtype."""
    digits, smallest = _FORMATS[dtype]
    exponents = np.array(np.inf, values.dtype).view(f"u{values.itemsize}")
    powers = (values.view(exponents.dtype) & exponents).view(values.dtype)
    return np.asarray(np.maximum(powers, 2.0**smallest) * 2.0**-digits)


def rounded_alike(values: Values, a: LazyTensor, b: LazyTensor) -> Values:
    """With the digits that both dtypes hold, so that a tensor and its cast become equal."""
    if not may_be_cast(a, b):
        return values
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False)
    for dtype in ("bfloat16", "float16"):
        if dtype in (a.dtype, b.dtype):
            values = NARROW_DTYPES[dtype](values)
    return values


def passed_through(original: LazyTensor, other: LazyTensor) -> str | None:
    """The narrower dtype, if `other` is what is left of `original` after a cast to it and back."""
    # A norm's ones are also what a cast leaves of the same weights after a little training.
    if not {original.dtype, other.dtype} <= _FORMATS.keys() or (other.size > 1 and other.is_constant()):
        return None
    for dtype, through in NARROW_DTYPES.items():
        start = 0, min(original.size, 64)  # most changes show at once
        if np.array_equal(through(original.read(*start)), other.read(*start)) and all(
            np.array_equal(through(x), y) for x, y in zip(original.blocks(), other.blocks(), strict=True)
        ):
            return dtype
    return None


def fits(tensor: LazyTensor, dtype: str) -> bool:
    """That narrow dtype holds each of its values exactly."""
    through = NARROW_DTYPES[dtype]
    return all(np.array_equal(through(x), x, equal_nan=True) for x in tensor.blocks())


def least_step(dtype: str) -> float:
    """The distance between its numbers that are nearest to zero."""
    digits, smallest = _FORMATS[dtype]
    return 2.0 ** (smallest - digits + 1)


def usual_error(dtype: str) -> float:
    """The most that a cast costs a value that is not too small for the dtype, relatively."""
    return 2.0 ** -_FORMATS[dtype][0]
