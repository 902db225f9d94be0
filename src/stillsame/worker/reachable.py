"""Finds what a model holds: its modules by path, and every object behind them."""

from __future__ import annotations

import enum
import functools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

from .framework import Framework, Held
from .generators import is_generator
from .nested import has_user_fields, join
from .values import is_array

# A model may refer to its trainer, and that to a whole data set. Neither is the model's state.
_DEEPEST_OBJECT = 4
_LONGEST_CONTAINER = 10_000
_DEEPEST_WRAPPER = 3

CONTAINERS = (dict, list, tuple, set, deque)
_ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None)})


def is_plain_object(framework: Framework, value: object) -> bool:
    """An object whose attributes are worth looking into."""
    if isinstance(value, (type, ModuleType, enum.Enum)) or is_array(framework, value):
        return False
    return has_user_fields(value) and hasattr(value, "__dict__") and not is_generator(framework, value)


def registered_modules(framework: Framework, root: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each once, with those that contain it first."""
    seen, pending = set(), [(path, root)]
    while pending:
        path, module = pending.pop()
        module = framework.unwrapped(module)
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            pending += reversed([(join(path, n), child) for n, child in framework.children(module).items()])


def named_modules(framework: Framework, model: object) -> dict[str, Any]:
    """Each module once, by path, including those kept in plain lists and dicts."""
    found: dict[int, tuple[str, Any]] = {}

    def register(path: str, root: Any) -> None:
        if id(root) not in found:
            for entry in registered_modules(framework, root, path):
                found.setdefault(id(entry[1]), entry)

    roots = {"": model} if isinstance(model, framework.module_type) else _modules_behind(framework, model)
    for name, root in roots.items():
        register(name if len(roots) > 1 else "", root)
    done = 0
    while done < len(found):  # registered names come first, so that a second reference never names a module
        pending, done = list(found.values())[done:], len(found)
        for path, module in pending:
            for name, value in framework.attributes(module).items():
                for inner_path, inner in _modules_in(framework, join(path, name), value):
                    register(inner_path, inner)
    return dict(found.values())


def held_in(framework: Framework, modules: dict[str, Any]) -> dict[str, Held]:
    """The parameters and buffers that have values."""
    found = ((join(path, name), h) for path, m in modules.items() for name, h in framework.held(m).items())
    return {path: held for path, held in found if held.tensor is not None}


def _modules_in(framework: Framework, path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, framework.module_type):
        yield path, value
    elif (
        isinstance(value, (dict, list, tuple))
        and len(value) <= _LONGEST_CONTAINER
        and depth < _DEEPEST_OBJECT
    ):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in _ATOMS:
                yield from _modules_in(framework, f"{path}[{key!r}]", item, depth + 1)


def _modules_behind(framework: Framework, function: object, depth: int = 0) -> dict[str, Any]:
    """The modules that a plain callable refers to, such as `model` in `lambda x: model(x).logits`."""
    found: dict[str, Any] = {}
    for name, value in _references(framework, function).items():
        inner = dict(_modules_in(framework, name, value))
        if not inner and depth < _DEEPEST_WRAPPER and (callable(value) or is_plain_object(framework, value)):
            inner = _modules_behind(framework, value, depth + 1)
        found.update({path: m for path, m in inner.items() if not any(m is f for f in found.values())})
    return found


def _references(framework: Framework, value: Any) -> dict[str, Any]:
    if isinstance(value, functools.partial):
        return {
            "func": value.func,
            **{f"args[{i}]": arg for i, arg in enumerate(value.args)},
            **value.keywords,
        }
    if isinstance(value, MethodType):
        return {"self": value.__self__}
    if isinstance(value, FunctionType):
        code = value.__code__
        defaults = dict(
            zip(reversed(code.co_varnames[: code.co_argcount]), reversed(value.__defaults__ or ()))
        )
        used = {name: value.__globals__[name] for name in code.co_names if name in value.__globals__}
        return {**used, **defaults, **(value.__kwdefaults__ or {}), **closure_of(value)}
    return dict(vars(value)) if is_plain_object(framework, value) else {}


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def everything(
    framework: Framework, roots: Iterable[object], *, through_functions: bool = False
) -> list[Any]:
    """Every container, object, tensor, array and generator behind the roots, each once.

    `through_functions`: also what the model's code has captured, refers to weakly, or names as a global.
    """
    found: dict[int, Any] = {}
    queue: deque[tuple[Any, int]] = deque((root, 0) for root in roots)
    while queue:
        value, depth = queue.popleft()
        if type(value) in _ATOMS or id(value) in found:
            continue
        inner: list[Any] = []
        if isinstance(value, framework.module_type):  # a scripted one keeps these out of `vars`
            depth = 0
            inner += [
                *framework.children(value).values(),
                *(h.tensor for h in framework.held(value).values()),
            ]
            inner += [framework.forward(value)] * through_functions
        if isinstance(value, CONTAINERS) and len(value) <= _LONGEST_CONTAINER:
            inner += value.values() if isinstance(value, dict) else value
        if isinstance(value, (functools.partial, MethodType)):
            inner += [*_references(framework, value).values(), getattr(value, "__func__", None)]
        elif isinstance(value, weakref.ref):
            inner += [value()] * through_functions
        elif isinstance(value, FunctionType):
            if through_functions and depth < _DEEPEST_WRAPPER:
                inner += _references(framework, value).values()
                depth += 1
        elif is_plain_object(framework, value) and depth < _DEEPEST_OBJECT:
            inner.append(vars(value))
            depth += 1
        found[id(value)] = value
        queue.extend((item, depth) for item in inner)
    return list(found.values())
