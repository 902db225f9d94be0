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

from stillsame.portable.nested import extended, object_fields, rebuilt

_DEEPEST_OBJECT = 8
_ATOMS = (torch.Tensor, np.ndarray, str, bytes, int, float, type(None), enum.Enum, ModuleType)


def leaves(value: Any, path: str = "", _parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, as in `past.layers[0].keys`."""
    for leaf_path, leaf in _flatten(value, path)[0]:
        fields = _fields(leaf, _parents)
        if fields is None:
            yield leaf_path, leaf
        else:
            for key, field in fields.items():
                yield from leaves(field, extended(leaf_path, key), (*_parents, id(leaf)))


def mapped(
    change: Callable[[str, Any], Any], value: Any, path: str = "", _parents: tuple[int, ...] = ()
) -> Any:
    """A copy of the structure with `change(path, leaf)` in place of each leaf."""
    found, structure = _flatten(value, path)
    changed = []
    for leaf_path, leaf in found:
        fields = _fields(leaf, _parents)
        if fields is None:
            changed.append(change(leaf_path, leaf))
        else:
            parents = (*_parents, id(leaf))
            new = {
                key: mapped(change, item, extended(leaf_path, key), parents) for key, item in fields.items()
            }
            changed.append(rebuilt(leaf, new))
    return structure.unflatten(changed)


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """A tensor that stands in two places stays one tensor: attention asks `query is key`."""
    done: dict[int, Any] = {}

    def once(_: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor | np.ndarray) and id(leaf) not in done:
            done[id(leaf)] = change(leaf) if isinstance(leaf, torch.Tensor) else leaf.copy()
        return done.get(id(leaf), leaf)

    return mapped(once, value)


def tensors(value: Any) -> dict[str, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(value) if isinstance(leaf, torch.Tensor)}


def _flatten(value: Any, path: str) -> tuple[list[tuple[str, Any]], optree.PyTreeSpec]:
    try:
        optree.tree_structure(value)  # without paths, which would take much memory before they fail
    except RecursionError:  # it holds itself or is too deep, and `_fields` knows where to stop
        return [(path, value)], optree.treespec_leaf(none_is_leaf=True)
    keys, found, structure = optree.tree_flatten_with_path(value, none_is_leaf=True)
    return [(extended(path, *key), leaf) for key, leaf in zip(keys, found, strict=True)], structure


def _fields(value: Any, parents: tuple[int, ...]) -> dict[Any, Any] | None:
    if isinstance(value, _ATOMS) or id(value) in parents or len(parents) >= _DEEPEST_OBJECT:
        return None
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, type | torch.nn.Module) or (callable(value) and not dataclasses.is_dataclass(value)):
        return None
    return object_fields(value)
