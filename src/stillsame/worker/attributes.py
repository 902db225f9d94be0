"""Sends a model's attributes as plain data, and moves such a value into another model."""

from __future__ import annotations

import copy
import functools
from types import MethodType
from typing import Any

import numpy as np

from ..portable import generators, nested, parcels
from ..portable.attributes import attributes_in, attributes_of, comparable_leaves
from ..portable.framework import FORWARD_HOOKS, Framework
from ..portable.values import LeafCopier, Tree


def take_model_state(framework: Framework, modules: dict[str, Any]) -> dict[str, Any]:
    copier = LeafCopier(framework)
    return {
        "attributes": [
            [facts, _read(framework, copier, value), parcels.packed(framework, value, [], copier)]
            for value, facts in attributes_in(framework, modules)
        ],
        "layer_types": {path: framework.layer_type(m) for path, m in modules.items()},
    }


def _read(framework: Framework, copier: LeafCopier, value: Any) -> Tree:
    return {
        path: (copier.leaf(leaf) or ("label", repr(leaf), "")) if kind == "value" else (kind, leaf, "")
        for path, kind, leaf in comparable_leaves(framework, value, generators.state_of)
    }


def value_of(framework: Framework, module: Any, name: str) -> Any:
    """An attribute's value, copied so that it outlasts the state that the model is in."""

    def own(_: str, leaf: Any) -> Any:
        if isinstance(leaf, framework.tensor_type):
            return framework.copy(leaf)
        stateful = isinstance(leaf, np.ndarray) or generators.is_generator(framework, leaf)
        return _copied(leaf) if stateful else leaf

    return nested.mapped(own, next(value for n, value, _, _ in attributes_of(framework, module) if n == name))


def _copied(value: Any) -> Any:
    if str(type(value).__module__).startswith("torch"):  # older generators refuse deepcopy
        return type(value)(value.device).set_state(value.get_state())
    return copy.deepcopy(value)


def take_out(module: Any, name: str) -> None:
    *route, last = name.split(".")
    vars(functools.reduce(getattr, route, module)).pop(last, None)


def put_in(framework: Framework, module: Any, name: str, value: Any) -> None:
    *route, last = name.split(".")
    if isinstance(value, MethodType) and isinstance(value.__self__, type(module)):
        value = MethodType(value.__func__, module)
    if route:
        vars(functools.reduce(getattr, route, module))[last] = value
    elif name in FORWARD_HOOKS:
        getattr(module, name).clear()
        getattr(module, name).update({-1 - number: hook for number, hook in enumerate(value)})
    else:
        framework.put(module, name, value)
