"""Walks and rebuilds nested values: optree's containers, and any object that has fields."""

from __future__ import annotations

import copy
import dataclasses
import enum
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import optree
import torch

from stillsame.trace.values import join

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
                yield from leaves(field, _extended(leaf_path, key), (*_parents, id(leaf)))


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
                key: mapped(change, item, _extended(leaf_path, key), parents) for key, item in fields.items()
            }
            changed.append(_rebuilt(leaf, new))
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
    return [(_extended(path, *key), leaf) for key, leaf in zip(keys, found, strict=True)], structure


def _extended(path: str, *keys: Any) -> str:
    for key in keys:
        path = join(path, key if isinstance(key, str) and key.isidentifier() else f"[{key!r}]")
    return path


def _fields(value: Any, parents: tuple[int, ...]) -> dict[Any, Any] | None:
    if isinstance(value, _ATOMS) or id(value) in parents or len(parents) >= _DEEPEST_OBJECT:
        return None
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, type | torch.nn.Module):
        return None
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    if callable(value) or not has_user_fields(value):
        return None
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
    fields = {name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)}
    return {**fields, **getattr(value, "__dict__", {})} or None


def has_user_fields(value: Any) -> bool:
    """Loggers, threads, queues and files belong to the process, not to a model or its results."""
    if isinstance(value, SimpleNamespace | Namespace):
        return True
    package = (type(value).__module__ or "").partition(".")[0]
    return package == "__main__" or package not in sys.stdlib_module_names


def _rebuilt(original: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(original, list | tuple):
        return getattr(original, "_make", type(original))(fields.values())
    if isinstance(original, Mapping) and not isinstance(original, MutableMapping):
        return fields
    rebuilt = copy.copy(original)
    for key, value in fields.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = value
        elif key in getattr(rebuilt, "__dict__", ()):
            vars(rebuilt)[key] = value
        else:
            object.__setattr__(rebuilt, key, value)
    return rebuilt
