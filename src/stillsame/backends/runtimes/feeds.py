"""Gives the user's inputs to a graph's: by name, else by order."""

from __future__ import annotations

import re
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stillsame.backends.channels import TO_FIRST, TO_LAST, Move
from stillsame.backends.runtimes.graph import Port
from stillsame.backends.torch import nested
from stillsame.backends.torch.arrays import Copier, replaced, view_of
from stillsame.core.runner import Inputs
from stillsame.core.values import Array, Tree
from stillsame.wording import count, listing


@dataclass(frozen=True)
class Binding:
    inputs: Inputs
    named: dict[Any, Any]
    """The arguments, positional ones first."""
    wanted: list[Port]
    paths: dict[str, str]
    """By graph input: the path in `named` of the value that it gets."""

    @classmethod
    def of(cls, inputs: Inputs, wanted: list[Port], parameters: tuple[str, ...]) -> Binding:
        """`parameters`: the other side's, which name positional arguments and give keywords an order."""
        if inputs.args and len(inputs.args) <= len(parameters):
            named = {**dict(zip(parameters, inputs.args, strict=False)), **inputs.kwargs}
            if len(paths := _by_name(named, wanted)) == len(wanted):
                return cls(inputs, named, wanted, paths)
        positional = dict(enumerate(inputs.args))
        keywords = {
            name: inputs.kwargs[name] for name in (*parameters, *inputs.kwargs) if name in inputs.kwargs
        }
        paths = _by_name(keywords, wanted)
        left = [value for value in wanted if value.name not in paths]
        may_be_renamed = not paths or all(not v.name.isidentifier() or parameters for v in left)
        if not may_be_renamed or any(value.name in parameters for value in left):
            keywords = {}  # the spare ones are inputs that the graph dropped
        paths |= _by_order({**positional, **keywords}, left, set(paths.values()))
        # Positional arguments take the graph's names, by which masks are known.
        takers = {path: name for name, path in paths.items() if name not in inputs.kwargs}
        renamed = {takers.get(f"[{place}]", place): value for place, value in positional.items()}
        paths |= {name: _path_of(name) for name in renamed if isinstance(name, str)}
        return cls(inputs, {**renamed, **inputs.kwargs}, wanted, paths)

    def recorded(self) -> Tree:
        return Copier().tree(_in_order(self.named))

    def feeds(self, floats: str | None = None) -> dict[str, Any]:
        """`floats`: the dtype for all floating-point inputs, in place of the declared ones."""
        leaves = dict(nested.leaves(self.named))
        return {
            value.name: _converted(leaves[self.paths[value.name]], value, floats)
            for value in self.wanted
            if value.name in self.paths
        }

    def reordered(self) -> list[str]:
        """The inputs whose channels are moved on the way in."""
        leaves = dict(nested.leaves(self.named))
        return [port.name for port in self.wanted if _channel_move(leaves[self.paths[port.name]], port)]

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
            shape, given = value.shape, np.shape(feeds[value.name])
            if shape is not None and len(shape) != len(given):
                return (
                    f"the input {value.name!r} has shape {list(given)}, "
                    f"but the graph needs {count(len(shape), 'axis', 'axes')}. Check the batch axis."
                )
        return None


def _candidates(named: dict[Any, Any]) -> dict[str, Any]:
    """Exporters flatten nested inputs, and leave out None."""
    found = nested.leaves(_in_order(named))
    return {path: leaf for path, leaf in found if isinstance(view_of(leaf), Array) or _is_text(leaf)}


def _in_order(value: Any) -> Any:
    """The walk sorts a plain dict's keys, where exporters keep the order that they were given in."""
    if type(value) is dict:
        return OrderedDict((key, _in_order(item)) for key, item in value.items())
    return [_in_order(item) for item in value] if type(value) in (list, tuple) else value


def _path_of(name: str) -> str:
    return next(nested.leaves({name: None}))[0]


def _is_text(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OUS"


def _spelling(name: str) -> str:
    """`past[0].key` is `past_0_key` to one exporter and `past.0.key` to another."""
    return re.sub(r"[\W_]+", "_", name).strip("_").lower()


def _by_name(named: dict[Any, Any], wanted: list[Port]) -> dict[str, str]:
    given = _candidates({name: value for name, value in named.items() if isinstance(name, str)})
    spelt = {_spelling(path): path for path in given}
    paths: dict[str, str] = {}
    for name in (value.name for value in wanted):
        # The TorchScript exporter numbers a name that it uses again, as in input.1.
        tried = (_path_of(name), spelt.get(_spelling(name)), re.sub(r"\.\d+$", "", name))
        if path := next((p for p in tried if p in given and p not in paths.values()), None):
            paths[name] = path
    return paths


def _by_order(spare: dict[Any, Any], wanted: list[Port], taken: set[str]) -> dict[str, str]:
    given = {path: leaf for path, leaf in _candidates(spare).items() if path not in taken}
    arrays = {path: leaf for path, leaf in given.items() if not isinstance(leaf, int | float)}
    left = list((arrays if len(arrays) >= len(wanted) else given).items())
    paths = {}
    for number, value in enumerate(wanted[: len(left)]):
        choices = left[: max(len(left) - (len(wanted) - number), 0) + 1]  # some may have been dropped
        chosen = next((i for i, (_, leaf) in enumerate(choices) if _fits(leaf, value)), 0)
        paths[value.name] = left[chosen][0]
        left = left[chosen + 1 :]
    return paths


def _fits(leaf: Any, port: Port) -> bool:
    array = view_of(leaf)
    if not isinstance(array, Array) or array.inexact != port.is_float:
        return False
    return port.admits(array.data.shape) or _channel_move(leaf, port) is not None


def _channel_move(leaf: Any, port: Port) -> Move | None:
    """Only where the sizes that the graph fixes rule out the given order, whatever the batch size."""
    array = view_of(leaf)
    if not isinstance(array, Array) or not port.shape or array.data.ndim < 3:
        return None
    if not (array.inexact or array.dtype == "uint8"):
        return None
    any_batch = replace(port, shape=[None, *port.shape[1:]])
    if any_batch.admits(array.data.shape):
        return None
    return next((m for m in (TO_LAST, TO_FIRST) if any_batch.admits(np.moveaxis(array.data, *m).shape)), None)


def _converted(leaf: Any, port: Port, floats: str | None) -> Any:
    array = view_of(leaf)
    if not isinstance(array, Array):
        return leaf
    data = np.moveaxis(array.data, *move) if (move := _channel_move(leaf, port)) else array.data
    if port.dtype is None:
        return data.copy()
    with np.errstate(all="ignore"):
        cast = data.astype(floats if floats and port.is_float else port.dtype, order="C")
    # A cast that changed whole numbers would hide the mismatch. The runtime reports it instead.
    return cast if port.is_float or np.array_equal(cast, data) else data.copy()
