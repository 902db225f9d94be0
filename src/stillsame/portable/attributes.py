"""Lists what each module of a model holds: its attributes with their values, and its structure without."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from . import generators, nested, reachable
from .framework import Framework
from .values import is_array

_DEEPEST_OBJECT = 2
_INSTALLED = tuple(sysconfig.get_paths()[kind] + os.sep for kind in ("purelib", "platlib"))


class FoundAttribute(NamedTuple):
    value: Any
    facts: dict[str, Any]
    """The fields of `core.state.Attribute` that are plain data."""


def attributes_in(framework: Framework, modules: dict[str, Any]) -> Iterator[FoundAttribute]:
    # A module in a plain list is in no checkpoint, and so nothing in it is.
    registered = dict(reachable.registered_modules(framework, modules[""])) if "" in modules else modules
    in_checkpoint = set(map(id, registered.values()))
    found = [
        (path, name, value, role, saved and id(module) in in_checkpoint)
        for path, module in modules.items()
        for name, value, role, saved in attributes_of(framework, module)
    ]
    saved_memory = {
        framework.memory(t) for _, _, value, _, saved in found if saved for t in _tensors(framework, value)
    }
    for path, name, value, role, saved in found:
        tensors = _tensors(framework, value)
        memory = list(map(framework.memory, tensors))
        may_mirror = role in ("parameter", "buffer", "tensor") and bool(memory) and not saved
        facts = {
            "module": path,
            "name": name,
            "role": role,
            "saved": saved,
            "identity": memory[0] if isinstance(value, framework.tensor_type) else None,
            "inference": any(map(framework.is_inference, tensors)),
            "mirrors_saved": may_mirror and saved_memory.issuperset(memory),
        }
        yield FoundAttribute(value, facts)


def attributes_of(framework: Framework, module: Any) -> Iterator[tuple[str, Any, str, bool]]:
    """Each one's name, value and role, and whether the module saves it."""
    for name, held in framework.held(module).items():
        yield name, held.tensor, held.role, held.saved
    yield "training", framework.is_training(module), "mode", False
    for name, value in _settings(framework, framework.attributes(module)):
        yield name, value, _role(framework, value), False
    for name, table in framework.hook_tables(module).items():
        yield name, list(table.values()), "hook", False


def _tensors(framework: Framework, value: Any) -> list[Any]:
    if isinstance(value, framework.tensor_type):
        return [value]
    return [leaf for _, leaf in framework.leaves(value) if isinstance(leaf, framework.tensor_type)]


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
    return "tensor" if any(is_array(framework, leaf) for _, leaf in framework.leaves(value)) else "setting"


def comparable_leaves(
    framework: Framework, value: Any, state_of: Callable[[Any], Any], path: str = "", depth: int = 0
) -> Iterator[tuple[str, str, Any]]:
    """Each leaf's path and kind: a "value", a "label" with its text, or "opaque" with its type's name.

    A generator counts as its state, and a function as its name and the values that it has captured.
    """
    for leaf_path, leaf in framework.leaves(value, path):
        if generators.is_generator(framework, leaf):
            yield from comparable_leaves(framework, state_of(leaf), state_of, leaf_path, depth)
        elif isinstance(leaf, (weakref.ref, framework.module_type)):
            yield leaf_path, "opaque", type(leaf).__name__
        elif callable(leaf) and not isinstance(leaf, type):
            name, fields = callable_parts(framework, leaf)
            yield leaf_path, "label", name
            if depth < _DEEPEST_OBJECT:
                yield from comparable_leaves(framework, fields, state_of, leaf_path, depth + 1)
        else:
            yield leaf_path, "value", leaf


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


def structure_of(
    framework: Framework, modules: dict[str, Any], identity: Callable[[Any], object] = id
) -> dict[str, Any]:
    """The plain fields of `core.structure.ModelStructure`. `identity` is equal for tied tensors."""
    libraries = {_library_of(type(module)) for module in modules.values()} - {None, framework.name}
    layers, tensors = {}, {}
    first_paths: dict[object, str] = {}
    for path, module in modules.items():
        held = framework.held(module)
        built = {name: item for name, item in held.items() if item.tensor is not None and not item.lazy}
        layers[path] = {
            "layer_type": framework.layer_type(module),
            "training": framework.is_training(module),
            "lazy": any(item.lazy for item in held.values()),
            "hooks": [
                [kind, key, callable_parts(framework, hook)[0], _library_of(hook) in libraries]
                for holder in (module, *(item.tensor for item in built.values()))
                for kind, key, hook in framework.hooks(holder)
            ],
        }
        for name, item in built.items():
            tensors[nested.join(path, name)] = {
                "module": path,
                "saved": item.saved,
                "dtype": framework.dtype(item.tensor),
                "device": framework.device(item.tensor),
                "trainable": item.trainable,
                "tied_to": first_paths.setdefault(identity(item.tensor), nested.join(path, name)),
            }
    return {"layers": layers, "tensors": tensors}


def _library_of(thing: Any) -> str | None:
    """The installed package that defines a class or function. None for the user's own code."""
    name = getattr(thing, "__module__", None) or ""
    file = getattr(sys.modules.get(name), "__file__", None)
    installed = file and (nested.is_installed_file(file) or file.startswith(_INSTALLED))
    return name.partition(".")[0] if installed else None
