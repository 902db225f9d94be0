"""Finds what a model holds: its modules by path, and every object behind them."""

from __future__ import annotations

import enum
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

from .framework import Framework, RegisteredTensor
from .generators import is_generator
from .nested import has_user_fields, join
from .values import is_array

# A model may refer to its trainer, and that to a whole data set. Neither is the model's state.
DEEPEST_OBJECT = 4
LONGEST_CONTAINER = 10_000
_DEEPEST_WRAPPER = 3

CONTAINERS = (dict, list, tuple, set, deque)
_ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None)})


def is_plain_object(framework: Framework, value: object) -> bool:
    """An object whose attributes are worth looking into."""
    if isinstance(value, (type, ModuleType, enum.Enum)) or is_array(framework, value):
        return False
    if isinstance(value, framework.module_type):
        return True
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

    roots = {"": model}
    if not isinstance(model, framework.module_type):
        roots = modules_behind(framework.module_type, functools.partial(is_plain_object, framework), model)
    for name, root in roots.items():
        register(name if len(roots) > 1 else "", root)
    done = 0
    while done < len(found):  # registered names come first, so that a second reference never names a module
        pending, done = list(found.values())[done:], len(found)
        for path, module in pending:
            for name, value in framework.attributes(module).items():
                for inner_path, inner in modules_in(framework.module_type, join(path, name), value):
                    register(inner_path, inner)
    return dict(found.values())


def held_in(framework: Framework, modules: dict[str, Any]) -> dict[str, RegisteredTensor]:
    """The parameters and buffers that have values."""
    found = ((join(path, name), h) for path, m in modules.items() for name, h in framework.held(m).items())
    return {path: held for path, held in found if held.tensor is not None}


def modules_in(module_type: type, path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, module_type):
        yield path, value
    elif (
        isinstance(value, (dict, list, tuple)) and len(value) <= LONGEST_CONTAINER and depth < DEEPEST_OBJECT
    ):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in _ATOMS:
                yield from modules_in(module_type, f"{path}[{key!r}]", item, depth + 1)


def modules_behind(
    module_type: type, is_plain: Callable[[object], bool], function: object, depth: int = 0
) -> dict[str, Any]:
    """The modules that a plain callable refers to, such as `model` in `lambda x: model(x).logits`."""
    found: dict[str, Any] = {}
    for name, value in (references(function) or (vars(function) if is_plain(function) else {})).items():
        inner = dict(modules_in(module_type, name, value))
        if not inner and depth < _DEEPEST_WRAPPER and (callable(value) or is_plain(value)):
            inner = modules_behind(module_type, is_plain, value, depth + 1)
        for path, module in inner.items():
            if not any(module is other for other in found.values()):
                found[path] = module
    return found


def references(value: object) -> dict[str, Any]:
    """What a function, a method or a partial has captured or names."""
    if isinstance(value, functools.partial):
        return {
            "func": value.func,
            **{f"args[{i}]": arg for i, arg in enumerate(value.args)},
            **value.keywords,
        }
    if isinstance(value, MethodType):
        return {"self": value.__self__}
    if isinstance(value, FunctionType):
        code, given = value.__code__, value.__defaults__ or ()
        defaults = dict(zip(code.co_varnames[code.co_argcount - len(given) :], given))
        used = {name: value.__globals__[name] for name in code.co_names if name in value.__globals__}
        return {**used, **defaults, **(value.__kwdefaults__ or {}), **closure_of(value)}
    return {}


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
        if isinstance(value, CONTAINERS) and len(value) <= LONGEST_CONTAINER:
            inner += value.values() if isinstance(value, dict) else value
        if isinstance(value, (functools.partial, MethodType)):
            inner += [*references(value).values(), getattr(value, "__func__", None)]
        elif isinstance(value, weakref.ref):
            inner += [value()] * through_functions
        elif isinstance(value, FunctionType):
            if through_functions and depth < _DEEPEST_WRAPPER:
                inner += references(value).values()
                depth += 1
        elif is_plain_object(framework, value) and depth < DEEPEST_OBJECT:
            inner.append(vars(value))
            depth += 1
        found[id(value)] = value
        queue.extend((item, depth) for item in inner)
    return list(found.values())
