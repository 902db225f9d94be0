"""Walks and rebuilds nested values: optree's containers, and any object that has fields."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import optree
import torch

from stillsame.backends.torch.state import generators
from stillsame.portable.nested import extended, is_code, object_fields, rebuilt, require_replayable

_DEEPEST_OBJECT = 8
_ATOMS = (torch.Tensor, np.ndarray, str, bytes, int, float, type(None), enum.Enum, ModuleType)


def leaves(
    value: Any, path: str = "", _parents: tuple[int, ...] = (), *, into_callables: bool = True
) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, as in `past.layers[0].keys`.

    A callable object is data among inputs and outputs. A model's own, such as a hook, counts as code.
    """
    for leaf_path, leaf in _flatten(value, path)[0]:
        fields = _fields(leaf, _parents, into_callables)
        if fields is None:
            yield leaf_path, leaf
        else:
            for key, field in fields.items():
                yield from leaves(
                    field, extended(leaf_path, key), (*_parents, id(leaf)), into_callables=into_callables
                )


def mapped(
    change: Callable[[str, Any], Any],
    value: Any,
    path: str = "",
    _parents: tuple[int, ...] = (),
    *,
    into_callables: bool = True,
) -> Any:
    """A copy of the structure with `change(path, leaf)` in place of each leaf."""
    found, structure = _flatten(value, path)
    changed = []
    for leaf_path, leaf in found:
        fields = _fields(leaf, _parents, into_callables)
        if fields is None:
            changed.append(change(leaf_path, leaf))
        else:
            parents = (*_parents, id(leaf))
            new = {
                key: mapped(change, item, extended(leaf_path, key), parents, into_callables=into_callables)
                for key, item in fields.items()
            }
            changed.append(rebuilt(leaf, new))
    return structure.unflatten(changed)


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Inputs for one run, from `(args, kwargs)`. Arrays, sets and random generators are copied.

    A tensor that stands in two places stays one tensor: attention asks `query is key`.
    """
    done: dict[int, Any] = {}

    def once(path: str, leaf: Any) -> Any:
        require_replayable(path, leaf)
        if id(leaf) not in done:
            done[id(leaf)] = leaf, change(leaf) if isinstance(leaf, torch.Tensor) else _own_copy(leaf)
        return done[id(leaf)][1]

    return mapped(once, value)


def _own_copy(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | set | bytearray):
        return leaf.copy()
    return generators.copied(leaf) if generators.is_generator(leaf) else leaf


def tensors(value: Any) -> dict[str, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(value) if isinstance(leaf, torch.Tensor)}


def _flatten(value: Any, path: str) -> tuple[list[tuple[str, Any]], optree.PyTreeSpec]:
    try:
        optree.tree_structure(value)  # without paths, which would take much memory before they fail
    except RecursionError:  # it holds itself or is too deep, and `_fields` knows where to stop
        return [(path, value)], optree.treespec_leaf(none_is_leaf=True)
    keys, found, structure = optree.tree_flatten_with_path(value, none_is_leaf=True)
    return [(extended(path, *key), leaf) for key, leaf in zip(keys, found, strict=True)], structure


def _fields(value: Any, parents: tuple[int, ...], into_callables: bool) -> dict[Any, Any] | None:
    if isinstance(value, _ATOMS) or id(value) in parents or len(parents) >= _DEEPEST_OBJECT:
        return None
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, type | torch.nn.Module) or generators.is_generator(value):
        return None
    if callable(value) and not dataclasses.is_dataclass(value) and (not into_callables or is_code(value)):
        return None
    return object_fields(value)
