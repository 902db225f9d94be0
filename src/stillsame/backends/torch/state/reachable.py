"""Finds what a model holds: its modules by path, and every object behind them."""

from __future__ import annotations

import enum
import functools
from collections import OrderedDict, deque
from collections.abc import Iterable
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.state.generators import is_generator
from stillsame.core.values import join
from stillsame.portable.nested import has_user_fields
from stillsame.portable.reachable import CONTAINERS as CONTAINERS
from stillsame.portable.reachable import (
    DEEPEST_OBJECT,
    LONGEST_CONTAINER,
    modules_behind,
    modules_in,
    references,
)

_TABLES = frozenset({dict, OrderedDict, set})
_ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None), torch.dtype, torch.device, torch.Size})


def is_plain_object(value: object) -> bool:
    """An object whose attributes are worth looking into."""
    others = (type, ModuleType, enum.Enum, torch.Tensor, np.ndarray)
    return not isinstance(value, others) and has_user_fields(value) and hasattr(value, "__dict__")


def attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds beside its registered parameters, buffers, children and hooks."""
    if isinstance(module, torch.jit.ScriptModule):
        parameters, buffers, _ = private.registered(module)
        found = private.script_attributes(module)
        skipped = private.MODULE_INTERNALS | parameters.keys() | buffers.keys()
    else:
        found, skipped = vars(module), private.MODULE_INTERNALS
    return {
        name: value
        for name, value in found.items()
        if name not in skipped and not name.startswith(private.FSDP_INTERNALS)
    }


def outermost_modules(model: object) -> dict[str, nn.Module]:
    """With any wrappers still on."""
    return {"": model} if isinstance(model, nn.Module) else modules_behind(nn.Module, is_plain_object, model)


def named_modules(model: object) -> dict[str, nn.Module]:
    """Each module once, by path, including those kept in plain lists and dicts."""
    found: dict[str, nn.Module] = {}
    seen: set[int] = set()

    def register(path: str, module: nn.Module) -> None:
        module = private.unwrapped(module)
        if id(module) not in seen:
            seen.add(id(module))
            found[path] = module
            for name, child in private.submodules(module).items():
                register(join(path, name), child)

    roots = outermost_modules(model)
    for name, root in roots.items():
        register(name if len(roots) > 1 else "", root)
    done = 0
    while done < len(found):  # registered names come first, so that a second reference never names a module
        pending, done = list(found.items())[done:], len(found)
        for path, module in pending:
            for name, value in attributes(module).items():
                for inner_path, inner in modules_in(nn.Module, join(path, name), value):
                    register(inner_path, inner)
    return found


def everything(roots: Iterable[object]) -> list[Any]:
    """Every container, object, tensor, array and generator behind the roots, each once."""
    found: dict[int, Any] = {}
    queue = deque((root, 0) for root in roots)
    while queue:
        value, depth = queue.popleft()
        if type(value) in _ATOMS or id(value) in found:
            continue
        if type(value) in _TABLES and not value:
            found[id(value)] = value
            continue
        if isinstance(value, nn.Module):
            depth = 0
        inner: list[Any] = []
        if isinstance(value, CONTAINERS) and value and len(value) <= LONGEST_CONTAINER:
            inner += value.values() if isinstance(value, dict) else value
        if isinstance(value, torch.jit.ScriptModule):
            inner += [*private.script_attributes(value).values(), *private.submodules(value).values()]
        elif isinstance(value, functools.partial | MethodType):
            inner += references(value).values()
        elif is_plain_object(value) and not is_generator(value) and depth < DEEPEST_OBJECT:
            inner.append(vars(value))
            # FSDP's bookkeeping is deep, and is of use only if all of it is put back.
            depth += not str(type(value).__module__).startswith("torch.distributed.fsdp")
        found[id(value)] = value
        queue.extend((item, depth) for item in inner)
    return list(found.values())
