"""Lists what each module holds, and moves such a value into another model."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from ..portable import generators, nested, parcels, reachable
from ..portable.framework import Framework
from ..portable.values import Copier, Tree, is_array, tensors_in

HOOKS = ("_forward_pre_hooks", "_forward_hooks")  # torch and Gluon name them alike
_DEEPEST_OBJECT = 2


def take_model_state(framework: Framework, modules: dict[str, Any]) -> dict[str, Any]:
    # A module in a plain list is in no checkpoint, and so nothing in it is.
    registered = dict(reachable.registered_modules(framework, modules[""])) if "" in modules else modules
    in_checkpoint = set(map(id, registered.values()))
    found = [
        (path, name, value, role, saved and id(module) in in_checkpoint)
        for path, module in modules.items()
        for name, value, role, saved in _attributes(framework, module)
    ]
    saved_memory = {framework.memory(value) for _, _, value, _, saved in found if saved and value is not None}
    copier, attributes = Copier(framework), []
    for path, name, value, role, saved in found:
        tensors = list(tensors_in(framework, value).values())
        memory = list(map(framework.memory, tensors))
        attribute = {
            "module": path,
            "name": name,
            "role": role,
            "saved": saved,
            "identity": memory[0] if isinstance(value, framework.tensor_type) else None,
            "inference": any(map(framework.is_inference, tensors)),
            "mirrors_saved": not saved and bool(memory) and saved_memory.issuperset(memory),
        }
        attributes.append(
            [attribute, _read(framework, copier, value), parcels.packed(framework, value, [], copier)]
        )
    return {
        "attributes": attributes,
        "layer_types": {path: framework.layer_type(m) for path, m in modules.items()},
    }


def _attributes(framework: Framework, module: Any) -> Iterator[tuple[str, Any, str, bool]]:
    for name, held in framework.held(module).items():
        yield name, held.tensor, held.role, held.saved
    yield "training", framework.is_training(module), "mode", False
    for name, value in _settings(framework, framework.attributes(module)):
        yield name, value, _role(framework, value), False
    for name in HOOKS:
        yield name, list(getattr(module, name, {}).values()), "hook", False


def _settings(
    framework: Framework, found: Any, prefix: str = "", depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """An object such as a config is opened, so that one of its fields can take the blame."""
    for name, value in found.items():
        if isinstance(value, framework.module_type):
            continue
        if (
            callable(value)
            or isinstance(value, reachable.CONTAINERS)
            or not reachable.is_plain_object(framework, value)
        ):
            yield nested.join(prefix, name), value
        elif depth < _DEEPEST_OBJECT:
            yield from _settings(framework, vars(value), nested.join(prefix, name), depth + 1)


def _role(framework: Framework, value: Any) -> str:
    if generators.is_generator(framework, value):
        return "generator"
    if callable(value):
        return "method"
    return "tensor" if any(is_array(framework, leaf) for _, leaf in nested.leaves(value)) else "setting"


def _read(framework: Framework, copier: Copier, value: Any, path: str = "", depth: int = 0) -> Tree:
    tree: Tree = {}
    for leaf_path, leaf in nested.leaves(value, path):
        if generators.is_generator(framework, leaf):
            tree.update(_read(framework, copier, generators.state_of(leaf), leaf_path, depth))
        elif isinstance(leaf, (weakref.ref, framework.module_type)):
            tree[leaf_path] = ("opaque", type(leaf).__name__, "")
        elif callable(leaf) and not isinstance(leaf, type):
            name, fields = callable_parts(framework, leaf)
            tree[leaf_path] = ("label", name, "")
            if depth < _DEEPEST_OBJECT:
                tree.update(_read(framework, copier, fields, leaf_path, depth + 1))
        else:
            tree[leaf_path] = copier.leaf(leaf) or ("label", repr(leaf), "")
    return tree


def callable_parts(framework: Framework, function: Any) -> tuple[str, dict[str, Any]]:
    """A function's name, and the values that it has captured."""
    if isinstance(function, functools.partial):
        name, fields = callable_parts(framework, function.func)
        return name, {**fields, "args": function.args, **function.keywords}
    if isinstance(function, MethodType):
        return callable_parts(framework, function.__func__)
    if isinstance(function, FunctionType):
        name = function.__qualname__.rpartition("<locals>.")[2]
        if name == "<lambda>":
            name = f"a lambda from line {function.__code__.co_firstlineno}"
        return name, reachable.closure_of(function)
    fields = dict(vars(function)) if reachable.is_plain_object(framework, function) else {}
    return getattr(function, "__name__", type(function).__name__), fields


def value_of(framework: Framework, module: Any, name: str) -> Any:
    """A slot's value, copied so that it outlasts the state that the model is in."""

    def own(_: str, leaf: Any) -> Any:
        if isinstance(leaf, framework.tensor_type):
            return framework.copy(leaf)
        stateful = isinstance(leaf, np.ndarray) or generators.is_generator(framework, leaf)
        return _copied(leaf) if stateful else leaf

    return nested.mapped(own, next(value for n, value, _, _ in _attributes(framework, module) if n == name))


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
    elif name in HOOKS:
        getattr(module, name).clear()
        getattr(module, name).update({-1 - number: hook for number, hook in enumerate(value)})
    else:
        framework.put(module, name, value)
