"""A graph as any runtime shows it: its inputs, and its inner values as a list of operators."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stillsame.core.run import INPUT, LARGEST_VALUE, Operand, Operator, OperatorKey
from stillsame.core.values import Array

Values = dict[str, Any]


@dataclass(frozen=True)
class Port:
    """An input. None stands for a dtype, shape or size that the graph leaves open."""

    name: str
    dtype: np.dtype[Any] | None
    shape: list[int | None] | None

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.name.startswith(("float", "bfloat"))

    def admits(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(self.shape) == len(shape)
            and all(size in (None, given) for size, given in zip(self.shape, shape, strict=True))
        )


class OperatorLog:
    """Given the nodes in execution order, it lists those that depend on an input. Tensors go by any key."""

    def __init__(self, inputs: Mapping[Any, object]) -> None:
        self.operators = [
            Operator(OperatorKey("", INPUT, nth), _recorded(value))
            for nth, value in enumerate(inputs.values())
        ]
        self.places: dict[Hashable, int] = {tensor: place for place, tensor in enumerate(inputs)}
        self._seen: Counter[tuple[str, str]] = Counter()

    def add(
        self,
        path: str,
        kind: str,
        operands: Iterable[Hashable],
        results: Mapping[Any, object],
        arguments: dict[str, Any] | None = None,
        *,
        view: bool = False,
    ) -> None:
        parents = tuple(dict.fromkeys(self.places[tensor] for tensor in operands if tensor in self.places))
        for tensor, value in results.items() if parents else ():
            self.places[tensor] = len(self.operators)
            key = OperatorKey(path, kind, self._seen[path, kind])
            self.operators.append(Operator(key, _recorded(value), parents, arguments or {}, view=view))
            self._seen[path, kind] += 1

    def operand(self, tensor: Hashable, shape: Iterable[int]) -> Operand:
        return Operand(self.places.get(tensor), tuple(shape))


def _recorded(value: object) -> Array | None:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = Array(value, value.dtype.name)
    return value if isinstance(value, Array) and value.data.size <= LARGEST_VALUE else None


def main_format(weights: Iterable[tuple[str, Iterable[int]]]) -> str:
    """From each constant's dtype and shape: the one that most weights have. Wider integers are indices."""
    sizes: Counter[str] = Counter()
    for dtype, shape in weights:
        if dtype not in ("bool", "int16", "int32", "int64", "uint32", "uint64"):
            sizes[dtype] += math.prod(shape)
    return max(sizes, key=sizes.__getitem__, default="float32")


def scoped_path(name: str) -> str:
    """The module in a node's name such as /layer1/layer1.0/conv/Conv, where a child repeats its container."""
    path: list[str] = []
    for scope in name.split("/")[1:-1] if name.startswith("/") else ():
        parts = scope.split(".")
        shared = next((n for n in range(len(parts) - 1, 0, -1) if path[-n:] == parts[:n]), 0)
        path += parts[shared:]
    return ".".join(path)
