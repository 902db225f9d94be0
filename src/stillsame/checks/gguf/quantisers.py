"""Could these two tensors be one, stored in each one's type?

llama.cpp's quantisers search for their scales, and may weigh columns by an importance matrix, so their
output cannot be worked out again. But whatever scale they choose, they keep the order of the values that
share it, and stay near each. The first of these shows a change far smaller than the quantiser's own error.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from stillsame.backends.gguf import import_gguf
from stillsame.core.tensors import LazyTensor, Values
from stillsame.core.values import NARROW_DTYPES
from stillsame.weights.casts import may_be_cast, within_cast

# In every type, so many neighbours share a scale.
_GROUP = 16
# Multiples of every type's block.
_AT_ONCE, _SORTED = 2**17, 2**12
# These round eight values at once, to the nearest entry of a table, which does not keep their order.
_BY_TABLE = ("IQ1", "IQ2", "IQ3")


@dataclass(frozen=True)
class Match:
    error: float
    """The relative distance."""
    problem: str | None = None
    """What the two types do not explain."""
    factor: float = 1.0
    """Of the second tensor along the first."""


def by_table(tensor: LazyTensor) -> bool:
    return tensor.dtype.startswith(_BY_TABLE)


def bits(tensor: LazyTensor) -> float:
    """For each value, with its share of the scales."""
    if tensor.is_float:
        return 32 if tensor.dtype == "float32" else 16
    values, size = _block(tensor)
    return 8 * size / values


def _block(tensor: LazyTensor) -> tuple[int, int]:
    gguf = import_gguf()
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.dtype]]
    return values, size


def match(a: LazyTensor, b: LazyTensor) -> Match:
    """Of two tensors of one shape."""
    quantised = [tensor for tensor in (a, b) if not tensor.is_float]
    ordered = not any(map(by_table, quantised))
    sums, problem = np.zeros(3), None
    with np.errstate(all="ignore"):
        for start in range(0, a.size, _AT_ONCE):
            x, y = (side.read(start, min(start + _AT_ONCE, a.size)) for side in (a, b))
            error = y - x
            sums += x.dot(x), error.dot(error), error.dot(x)
            if problem is not None or np.array_equal(x, y):
                continue
            if not (np.isfinite(x).all() and np.isfinite(y).all()):
                problem = "holds NaN or infinity"
            elif not quantised:
                problem = None if _is_cast(x, y, a, b) else "holds different values, which no cast explains"
            elif _too_far(x, error, quantised):
                problem = "holds different values, further off than its quantiser puts them"
            elif ordered and _out_of_order(x, y):
                problem = "holds slightly different values: some are in an order that rounding cannot give"
    squares, errors, along = map(float, sums)
    relative, slope = (math.sqrt(errors / squares), along / squares) if squares else (float(errors > 0), 0.0)
    # A quantiser's error points away from the values, but for a shrinking by its square at most.
    unbiased = max(relative / 2 + 6 * relative / math.sqrt(a.size), 2**-8)
    if problem is None and quantised and (relative > 0.9 or abs(slope) > max(unbiased, relative**2)):
        problem = "holds different values, which its quantiser does not explain"
    return Match(relative, problem, 1 + slope)


def _is_cast(x: Values, y: Values, a: LazyTensor, b: LazyTensor) -> bool:
    if may_be_cast(a, b) and within_cast(x, y, a.dtype, b.dtype):
        return True
    # The converter may have been given a 16-bit copy of the model.
    narrow = (NARROW_DTYPES[dtype] for dtype in ("bfloat16", "float16"))
    stored = NARROW_DTYPES.get(b.dtype) or np.asarray
    return any(np.array_equal(stored(cast(x)), y) or np.array_equal(x, cast(y)) for cast in narrow)


def _too_far(x: Values, error: Values, quantised: list[LazyTensor]) -> bool:
    """Some block is off by more than a step, in the root mean square. Rounding costs 0.29 of one."""
    block = max(_block(tensor)[0] for tensor in quantised)
    levels = [2 ** (math.ceil(bits(tensor)) - 1) for tensor in quantised]
    # A scale is a float16, which is coarse near zero.
    step = np.abs(x).reshape(-1, block).max(1) * sum(2 / n for n in levels) + 2**-25 * block * max(levels)
    rows = error.reshape(-1, block)
    return bool((np.einsum("ij,ij->i", rows, rows) > block * step**2).any())


def _out_of_order(x: Values, y: Values) -> bool:
    """Among all neighbours, and among all pairs in the first groups."""
    x, y = x.reshape(-1, _GROUP), y.reshape(-1, _GROUP)
    first = slice(_SORTED // _GROUP)
    order = np.argsort(x[first])
    by_size = [np.take_along_axis(side[first], order, 1) for side in (x, y)]
    return any(bool((np.diff(p) * np.diff(q) < 0).any()) for p, q in ((x, y), by_size))
