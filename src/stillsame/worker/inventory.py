"""Facts about a model that need no values: its layers, tensors, hooks, dtype and device."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

import numpy as np

from ..portable import nested, reachable
from ..portable.framework import Framework, is_float
from . import attributes


def size_of(tensor: Any) -> int:
    return int(np.prod(tuple(tensor.shape), dtype=np.int64))


def placement(framework: Framework, modules: dict[str, Any]) -> tuple[str | None, str]:
    """The dtype and the device of most of its weights."""
    held = list(reachable.held_in(framework, modules).values())
    dtypes: Counter[str] = Counter()
    devices: Counter[str] = Counter()
    for item in [item for item in held if item.role == "parameter"] or held:
        devices[framework.device(item.tensor)] += size_of(item.tensor)
        if is_float(framework.dtype(item.tensor)):
            dtypes[framework.dtype(item.tensor)] += size_of(item.tensor)
    return max(dtypes, key=dtypes.__getitem__, default=None), max(
        devices, key=devices.__getitem__, default="cpu"
    )


def take_structure(framework: Framework, modules: dict[str, Any]) -> dict[str, Any]:
    libraries = {_library_of(type(module)) for module in modules.values()} - {None, framework.name}
    layers, tensors = {}, {}
    first_names: dict[int, str] = {}
    for path, module in modules.items():
        held = framework.held(module)
        layers[path] = {
            "layer_type": framework.layer_type(module),
            "training": framework.is_training(module),
            "lazy": any(item.lazy for item in held.values()),
            "hooks": [
                [kind, key, attributes.callable_parts(framework, hook)[0], _library_of(hook) in libraries]
                for name, kind in zip(attributes.HOOKS, ("forward pre-hook", "forward hook"))
                for key, hook in getattr(module, name, {}).items()
            ],
        }
        for name, item in held.items():
            if item.tensor is not None:
                tensors[nested.join(path, name)] = {
                    "module": path,
                    "saved": item.saved,
                    "dtype": framework.dtype(item.tensor),
                    "device": framework.device(item.tensor),
                    "trainable": item.trainable,
                    "tied_to": first_names.setdefault(id(item.tensor), nested.join(path, name)),
                }
    return {"layers": layers, "tensors": tensors}


def _library_of(thing: Any) -> str | None:
    """The installed package that defines a class or function. None for the user's own code."""
    name = getattr(thing, "__module__", None) or ""
    file = getattr(sys.modules.get(name), "__file__", None)
    return name.partition(".")[0] if file and nested.is_installed_file(file) else None
