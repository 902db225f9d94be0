"""Walks and rebuilds nested values, under the same paths as the back ends in our own process."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import inspect
import io
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ..errors import UsageError

_DEEPEST = 12
_ATOMS = (np.ndarray, np.generic, str, bytes, int, float, type(None), enum.Enum, ModuleType, type)
_FRAMEWORKS = frozenset({"torch", "jax", "jaxlib", "flax", "keras", "tf_keras", "tensorflow", "mxnet"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child and child[0] != "[" else parent + child


def within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith((f"{ancestor}.", f"{ancestor}["))


def leaves(
    value: Any, path: str = "", _parents: tuple[int, ...] = (), *, into_callables: bool = True
) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, as in `past.layers[0].keys`.

    A callable object is data among inputs and outputs. A model's own, such as a hook, counts as code.
    """
    fields = _fields(value, _parents, into_callables)
    if fields is None:
        yield path, value
        return
    for key, field in fields.items():
        yield from leaves(field, extended(path, key), (*_parents, id(value)), into_callables=into_callables)


def mapped(
    change: Callable[[str, Any], Any],
    value: Any,
    path: str = "",
    _parents: tuple[int, ...] = (),
    *,
    into_callables: bool = True,
) -> Any:
    """A copy of the structure with `change(path, leaf)` in place of each leaf."""
    fields = _fields(value, _parents, into_callables)
    if fields is None:
        return change(path, value)
    parents = (*_parents, id(value))
    return rebuilt(
        value,
        {
            k: mapped(change, v, extended(path, k), parents, into_callables=into_callables)
            for k, v in fields.items()
        },
    )


def extended(path: str, *keys: Any) -> str:
    for key in keys:
        path = join(path, key if isinstance(key, str) and key.isidentifier() else f"[{key!r}]")
    return path


def _fields(value: Any, parents: tuple[int, ...], into_callables: bool) -> dict[Any, Any] | None:
    if isinstance(value, _ATOMS) or id(value) in parents or len(parents) >= _DEEPEST:
        return None
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, (list, tuple, deque)):
        return dict(enumerate(value))
    if callable(value) and (not into_callables or is_code(value)):
        return None
    # The tensors of every framework have a dtype and a shape.
    return None if hasattr(type(value), "dtype") and hasattr(type(value), "shape") else object_fields(value)


def is_code(value: Any) -> bool:
    """Whether a callable is a function, a class or a framework's module, and not data that can be called."""
    if inspect.isroutine(value) or isinstance(value, (type, np.ufunc)):
        return True
    packages = (str(kind.__module__).partition(".")[0] for kind in type(value).__mro__)
    return "__name__" in getattr(value, "__dict__", ()) or not _FRAMEWORKS.isdisjoint(packages)


def require_replayable(path: str, leaf: Any) -> None:
    """For a leaf of the inputs, under its path in `(args, kwargs)`."""
    if isinstance(leaf, Iterator) and not (isinstance(leaf, io.IOBase) and (leaf.closed or leaf.writable())):
        name = path[3:].lstrip(".")
        raise UsageError(
            f"The input {name} is an iterator ({type(leaf).__name__}), which the first run would use up. "
            "Pass a list, or a function that makes the iterator and calls the model. "
            "Several batches go in batches=."
        )


def object_fields(value: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    if not has_user_fields(value):
        return None
    attributes = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
    fields = {name: getattr(value, name) for name in attributes if name[:2] != "__" and hasattr(value, name)}
    return {**fields, **getattr(value, "__dict__", {})} or None


def has_user_fields(value: Any) -> bool:
    """Loggers, threads, queues and files belong to the process, not to a model or its results."""
    package = str(type(value).__module__).partition(".")[0]  # that of a Cython function is no text
    return isinstance(value, (SimpleNamespace, Namespace)) or not _is_standard(package)


@functools.lru_cache(maxsize=None)
def _is_standard(package: str) -> bool:
    if hasattr(sys, "stdlib_module_names"):  # from Python 3.10 on
        return package != "__main__" and package in sys.stdlib_module_names
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.builtin_module_names or (file is not None and is_standard_file(file))


def is_standard_file(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not is_installed_file(file)


def is_installed_file(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def rebuilt(original: Any, fields: dict[Any, Any]) -> Any:
    kind: Any = type(original)
    if isinstance(original, deque):
        return kind(fields.values(), original.maxlen)
    if isinstance(original, (list, tuple)):
        return getattr(kind, "_make", kind)(list(fields.values()))
    if isinstance(original, Mapping) and not isinstance(original, MutableMapping):
        return fields
    made = copy.copy(original)
    if made is original:  # it holds itself to be immutable, and to write would change the user's own
        return original
    for key, value in fields.items():
        if isinstance(made, MutableMapping):
            made[key] = value
        elif key in getattr(made, "__dict__", ()):
            vars(made)[key] = value
        elif getattr(made, key, made) is not value:  # an unchanged field may be read-only
            object.__setattr__(made, key, value)
    return made
