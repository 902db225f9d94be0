"""Nested inputs and outputs whose arrays may be any framework's. Paths are those of the torch back end."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from stillsame.backends.torch.arrays import Copier
from stillsame.backends.torch.private import without_modes
from stillsame.core import spill
from stillsame.core.limits import DEEPEST
from stillsame.core.runner import Inputs
from stillsame.core.values import Array, Opaque, Tree, join
from stillsame.portable.nested import extended


def is_jax_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_array(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OSU"
    return isinstance(value, torch.Tensor) or is_jax_array(value)


def _children(value: Any, parents: tuple[int, ...]) -> dict[Any, Any] | None:
    if id(value) in parents or len(parents) > 2 * DEEPEST:  # twice, as the deepest inputs get wrapped
        return None
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not callable(value):  # a linen module is a dataclass too
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves(value: Any, path: str = "", _parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    children = _children(value, _parents)
    if children is None:
        yield path, value
        return
    # jit returns a dict sorted, so the order of its keys must not matter.
    by_name = isinstance(value, dict) and all(isinstance(key, str) for key in children)
    for key in sorted(children) if by_name else children:
        yield from leaves(children[key], extended(path, key), (*_parents, id(value)))


def mapped(
    change: Callable[[str, Any], Any], value: Any, path: str = "", _parents: tuple[int, ...] = ()
) -> Any:
    """A copy of the structure with `change(path, leaf)` in place of each leaf."""
    children = _children(value, _parents)
    if children is None:
        return change(path, value)
    new = {
        key: mapped(change, item, extended(path, key), (*_parents, id(value)))
        for key, item in children.items()
    }
    if isinstance(value, tuple):
        return type(value)(*new.values()) if hasattr(value, "_fields") else tuple(new.values())
    if isinstance(value, list):
        return list(new.values())
    if not dataclasses.is_dataclass(value):
        return new
    rebuilt = copy.copy(value)
    for name, item in new.items():
        object.__setattr__(rebuilt, name, item)
    return rebuilt


def map_arrays(change: Callable[[Any], Any], inputs: Inputs) -> Inputs:
    """An array that stands in two places stays one array: attention asks `query is key`."""
    done: dict[int, Any] = {}

    def once(_: str, leaf: Any) -> Any:
        if is_array(leaf) and id(leaf) not in done:
            done[id(leaf)] = change(leaf)
        return done.get(id(leaf), leaf)

    return Inputs(*mapped(once, (inputs.args, dict(inputs.kwargs))))


def recorded(value: Any) -> Tree:
    with without_modes():
        return {
            join(path, suffix): leaf
            for path, item in leaves(value)
            for suffix, leaf in _recorded_leaf(item).items()
        }


def _recorded_leaf(item: Any) -> Tree:
    if is_jax_array(item):
        jax = sys.modules["jax"]
        if isinstance(item, jax.core.Tracer):
            return {"": Opaque("traced array")}
        is_key = jax.dtypes.issubdtype(item.dtype, jax.dtypes.prng_key)
        item = jax.random.key_data(item) if is_key else item
    elif isinstance(item, torch.Tensor) or not hasattr(item, "__array__"):
        return Copier().tree(item)
    data = np.asarray(item)
    if data.dtype.kind == "V":  # bfloat16 and the like
        return {"": Array(spill.kept(data.astype(np.float32)), data.dtype.name)}
    return Copier().tree(data)


def values_of(array: Any) -> Array:
    """A copy of any framework's array."""
    leaf = recorded(array).get("")
    if not isinstance(leaf, Array):
        raise TypeError(f"{leaf or 'this value'} is no plain array")
    return leaf


def as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    values = values_of(array)
    return torch.from_numpy(values.data).to(getattr(torch, values.dtype))


def dtype_of(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def is_float(array: Any) -> bool:
    return "float" in dtype_of(array)
