"""Gives the user's inputs to a graph's: by name, else by order."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper

from stillsame.backends.onnx.graph import FLOATS
from stillsame.backends.protocol import Inputs
from stillsame.backends.torch import nested
from stillsame.backends.torch.arrays import Copier, replaced, view_of
from stillsame.trace.values import Array, Tree
from stillsame.wording import count, listing

Naming = Callable[[Inputs], dict[Any, Any]]
"""Puts arguments under the names that the other side's signature gives them."""


@dataclass(frozen=True)
class Binding:
    inputs: Inputs
    named: dict[Any, Any]
    """The arguments, positional ones first."""
    wanted: list[ValueInfoProto]
    paths: dict[str, str]
    """By graph input: the path in `named` of the value that it gets."""

    @classmethod
    def of(cls, inputs: Inputs, wanted: list[ValueInfoProto], naming: Naming | None) -> Binding:
        for named in [naming(inputs)] if naming and inputs.args else []:
            if len(paths := _by_name(named, wanted)) == len(wanted):
                return cls(inputs, named, wanted, paths)
        positional = dict(enumerate(inputs.args))
        paths = _by_name(dict(inputs.kwargs), wanted)
        # Once one keyword fits, the others are inputs that the graph dropped, not ones that it renamed.
        spare = positional if paths else {**positional, **inputs.kwargs}
        paths |= _by_order(spare, [value for value in wanted if value.name not in paths])
        # Positional arguments take the graph's names, by which masks are known.
        takers = {path: name for name, path in paths.items() if name not in inputs.kwargs}
        named = {takers.get(f"[{place}]", place): value for place, value in positional.items()}
        paths |= {
            name: next(nested.leaves({name: 0}))[0]
            for name in named
            if isinstance(name, str) and name in paths
        }
        return cls(inputs, {**named, **inputs.kwargs}, wanted, paths)

    def recorded(self) -> Tree:
        return Copier().tree(self.named)

    def feeds(self, *, exact_floats: bool = False) -> dict[str, Any]:
        leaves = dict(nested.leaves(self.named))
        return {
            value.name: _converted(leaves[self.paths[value.name]], value, exact_floats)
            for value in self.wanted
            if value.name in self.paths
        }

    def edited(self, values: Tree) -> Inputs:
        new = replaced(self.named, values)
        positional = [new[name] for name in list(self.named)[: len(self.inputs.args)]]
        return Inputs(tuple(positional), {name: new[name] for name in self.inputs.kwargs})

    def missing(self) -> str | None:
        if lacking := [value.name for value in self.wanted if value.name not in self.paths]:
            takes = listing([value.name for value in self.wanted], limit=8)
            return f"the inputs lack {listing(lacking)}; the graph takes {takes}. Add what is missing."
        return None

    def wrong_rank(self) -> str | None:
        feeds = self.feeds()
        for value in self.wanted:
            shape, given = _shape(value), np.shape(feeds[value.name])
            if shape is not None and len(shape) != len(given):
                return (
                    f"the input {value.name!r} has shape {list(given)}, "
                    f"but the graph needs {count(len(shape), 'axis', 'axes')}. Check the batch axis."
                )
        return None


def _candidates(named: dict[Any, Any]) -> dict[str, Any]:
    """Exporters flatten nested inputs, and leave out None."""
    found = nested.leaves(named)
    return {path: leaf for path, leaf in found if isinstance(view_of(leaf), Array) or _is_text(leaf)}


def _is_text(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OUS"


def _spelling(name: str) -> str:
    """`past[0].key` is `past_0_key` to one exporter and `past.0.key` to another."""
    return re.sub(r"[\W_]+", "_", name).strip("_").lower()


def _by_name(named: dict[Any, Any], wanted: list[ValueInfoProto]) -> dict[str, str]:
    given = _candidates({name: value for name, value in named.items() if isinstance(name, str)})
    spelt = {_spelling(path): path for path in given}
    paths = {}
    for name in (value.name for value in wanted):
        # The TorchScript exporter numbers a name that it uses again, as in input.1.
        tried = (name, spelt.get(_spelling(name)), re.sub(r"\.\d+$", "", name))
        if path := next((p for p in tried if p in given and p not in paths.values()), None):
            paths[name] = path
    return paths


def _by_order(spare: dict[Any, Any], wanted: list[ValueInfoProto]) -> dict[str, str]:
    given = _candidates(spare)
    arrays = {path: leaf for path, leaf in given.items() if not isinstance(leaf, int | float)}
    left = list((arrays if len(arrays) >= len(wanted) else given).items())
    paths = {}
    for number, value in enumerate(wanted[: len(left)]):
        choices = left[: max(len(left) - (len(wanted) - number), 0) + 1]  # some may have been dropped
        chosen = next((i for i, (_, leaf) in enumerate(choices) if _fits(leaf, value)), 0)
        paths[value.name] = left[chosen][0]
        left = left[chosen + 1 :]
    return paths


def _shape(value: ValueInfoProto) -> list[int | None] | None:
    tensor = value.type.tensor_type
    return [axis.dim_value or None for axis in tensor.shape.dim] if tensor.HasField("shape") else None


def _fits(leaf: Any, value: ValueInfoProto) -> bool:
    array, shape = view_of(leaf), _shape(value)
    if not isinstance(array, Array) or array.inexact != (value.type.tensor_type.elem_type in FLOATS):
        return False
    return shape is None or (
        len(shape) == array.data.ndim
        and all(size in (None, given) for size, given in zip(shape, array.data.shape, strict=True))
    )


def _converted(leaf: Any, value: ValueInfoProto, exact_floats: bool) -> Any:
    array, code = view_of(leaf), value.type.tensor_type.elem_type
    if not isinstance(array, Array) or not code:
        return leaf
    dtype = np.dtype(np.float64) if exact_floats and code in FLOATS else helper.tensor_dtype_to_np_dtype(code)
    with np.errstate(all="ignore"):
        cast = array.data.astype(dtype, order="C")
    # A cast that changed whole numbers would hide the mismatch. The runtime reports it instead.
    return cast if code in FLOATS or np.array_equal(cast, array.data) else array.data.copy()
