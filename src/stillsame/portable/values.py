"""Turns a framework's values into recorded ones, and back. A leaf is `(kind, array or text, dtype)`."""

from __future__ import annotations

import datetime
import decimal
import enum
import fractions
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Any, Dict, Tuple

import numpy as np

from . import generators, nested
from .contents import contents
from .framework import Framework

Leaf = Tuple[str, Any, str]
Tree = Dict[str, Leaf]

_LABELS = (str, bytes, enum.Enum, type, range, slice, PurePath, decimal.Decimal, fractions.Fraction)
_PLACES = ("dtype", "device", "Context")


def leaf_of(framework: Framework, item: Any) -> Leaf | None:
    """None for what says only where or how a result is held."""
    if item is None or (type(item).__name__ in _PLACES and type(item).__module__.startswith(framework.name)):
        return None
    if isinstance(item, framework.tensor_type):
        data = framework.array(item)
        if data is None:
            return "opaque", f"{type(item).__name__} with no readable values", ""
        return "array", data, framework.dtype(item)
    if isinstance(item, (*_LABELS, datetime.date)):
        return "label", repr(item), ""
    if isinstance(item, (set, frozenset)):
        return "label", "{" + ", ".join(sorted(map(repr, item))) + "}", ""
    if isinstance(item, (int, float, complex)) or hasattr(item, "__array__"):
        data = np.array(item)
        return (
            ("array", data, data.dtype.name)
            if data.dtype.kind in "biufc"
            else ("label", repr(data.tolist()), "")
        )
    return "opaque", type(item).__name__, ""


def same_leaf(a: Leaf | None, b: Leaf | None) -> bool:
    if a is None or b is None or a[0] != "array" or b[0] != "array":
        return a is b or (a is not None and b is not None and a[0] == b[0] and a[1] == b[1])
    return bool(a[2] == b[2] and same_bits(a[1], b[1]))


def same_tree(a: Tree, b: Tree) -> bool:
    return a.keys() == b.keys() and all(same_leaf(leaf, b[path]) for path, leaf in a.items())


def same_bits(a: Any, b: Any) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and (np.array_equal(a, b) or a.tobytes() == b.tobytes())


class LeafCopier:
    """Copies values at once, since a later layer may overwrite them, and keeps each tensor once."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._seen: dict[int, Leaf] = {}

    def tree(self, value: Any) -> Tree:
        tree = {}
        for path, item in contents(value, nested.leaves(value), partial(is_array, self._framework)):
            leaf = self.leaf(item)
            if leaf is not None:
                tree[path] = leaf
        return tree

    def leaf(self, item: Any) -> Leaf | None:
        leaf = leaf_of(self._framework, item)
        if leaf is None:
            return None
        key = self._framework.memory(item) if isinstance(item, self._framework.tensor_type) else id(item)
        if not same_leaf(self._seen.get(key), leaf):
            self._seen[key] = leaf
        return self._seen[key]


def is_array(framework: Framework, value: Any) -> bool:
    return isinstance(value, (framework.tensor_type, np.ndarray))


def tensors_in(framework: Framework, value: Any) -> dict[str, Any]:
    return {path: leaf for path, leaf in nested.leaves(value) if isinstance(leaf, framework.tensor_type)}


def map_arrays(framework: Framework, change: Callable[[Any], Any], value: Any) -> Any:
    """A tensor that stands in two places stays one tensor: attention asks `query is key`."""
    done: dict[int, Any] = {}

    def once(_: str, leaf: Any) -> Any:
        if is_array(framework, leaf) and id(leaf) not in done:
            done[id(leaf)] = change(leaf)
        elif generators.is_generator(framework, leaf) and id(leaf) not in done:
            done[id(leaf)] = generators.copied(leaf)
        return done.get(id(leaf), leaf)

    return nested.mapped(once, value)


def replaced(framework: Framework, value: Any, replacements: Tree) -> Any:
    """The structure of `value`, with recorded arrays in place of its own."""

    def change(path: str, leaf: Any) -> Any:
        kind, data, _ = replacements.get(path, ("absent", None, ""))
        if kind != "array":
            return leaf
        if isinstance(leaf, framework.tensor_type):
            return framework.like(data, leaf)
        if isinstance(leaf, (int, float)) and data.ndim == 0:
            return data.item()
        return data.astype(leaf.dtype) if isinstance(leaf, np.ndarray) else leaf

    return nested.mapped(change, value)
