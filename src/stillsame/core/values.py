"""Recorded values: nested inputs and outputs, flattened to one leaf a path."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.core.blocks import BLOCK, blocks
from stillsame.core.caches import paired_across_layouts

_MANTISSA_BITS = {
    "float64": 53,
    "complex128": 53,
    "float32": 24,
    "complex64": 24,
    "tf32": 11,
    "float16": 11,
    "complex32": 11,
    "bfloat16": 8,
}


@dataclass(frozen=True, eq=False)
class Array:
    """A tensor or number. `dtype` is the framework's; `data` is wider where NumPy lacks that type."""

    data: NDArray[Any]
    dtype: str

    @property
    def inexact(self) -> bool:
        return self.data.dtype.kind in "fc"

    def __str__(self) -> str:
        if self.data.ndim == 0:
            return str(self.data)
        return f"{self.dtype}{list(self.data.shape)}"


@dataclass(frozen=True)
class Label:
    """A value that is equal or not, such as a string."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Opaque:
    """A value that cannot be compared."""

    type_name: str

    def __str__(self) -> str:
        return f"a {self.type_name}"


Leaf = Array | Label | Opaque
Tree = dict[str, Leaf]


def unit_roundoff(dtype: str) -> float:
    """The largest relative error of rounding one number to this dtype."""
    return 2.0 ** -_MANTISSA_BITS.get(dtype, 3)  # what is left are the 8-bit formats


def narrower_dtype(a: str | None, b: str | None) -> str | None:
    """None unless both are known and they differ."""
    return max(a, b, key=unit_roundoff) if a and b and a != b else None


def _through_float16(values: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return values.astype(np.float16).astype(values.dtype)


def _through_bfloat16(values: NDArray[Any]) -> NDArray[Any]:
    bits = np.array(values, dtype=np.float32, ndmin=1).view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)
    return np.asarray(nearest_even.view(np.float32), dtype=values.dtype).reshape(values.shape)


NARROW_DTYPES = {"float16": _through_float16, "bfloat16": _through_bfloat16}
"""By name, what a round trip through that dtype leaves of some values."""


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child and child[0] != "[" else parent + child


def within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith((f"{ancestor}.", f"{ancestor}["))


def output_name(path: str) -> str:
    return join("output", path) if not path or path[0] == "[" else path


def same_leaf(a: Leaf, b: Leaf) -> bool:
    if not (isinstance(a, Array) and isinstance(b, Array)):
        return a == b
    x, y = a.data, b.data
    if x.base is not None and x.base is y.base and x.__array_interface__ == y.__array_interface__:
        return True
    return a is b or (x.shape == y.shape and all(map(_same_block, blocks(x, y, size=8 * BLOCK))))


def _same_block(pair: tuple[NDArray[Any], ...]) -> bool:
    x, y = pair
    equal = x == y
    return bool(equal.all() or (equal | ((x != x) & (y != y))).all())


def same_tree(a: Tree, b: Tree) -> bool:
    return a.keys() == b.keys() and all(same_leaf(leaf, b[path]) for path, leaf in a.items())


def paired_paths(a: Tree, b: Tree) -> Iterator[tuple[str, str]]:
    """Leaves under one path, then the remaining arrays in order, where their shapes are equal."""
    if a.keys() == b.keys():
        yield from zip(a, a, strict=True)
        return
    shapes = ({p: x.data.shape if isinstance(x, Array) else () for p, x in t.items()} for t in (a, b))
    in_caches, cached = paired_across_layouts(*shapes)
    spare = [(p, leaf) for p, leaf in b.items() if p not in a and p not in cached and isinstance(leaf, Array)]
    for path, leaf in a.items():
        if path in cached:
            yield from [(path, in_caches[path])] if path in in_caches else ()
        elif path in b:
            yield path, path
        elif isinstance(leaf, Array):
            for entry in spare:
                if entry[1].data.shape == leaf.data.shape and entry[1].inexact == leaf.inexact:
                    spare.remove(entry)
                    yield path, entry[0]
                    break
