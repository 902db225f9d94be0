"""Finds what a model holds: its modules by path, and every object behind them."""

from __future__ import annotations

import enum
import functools
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from stillsame.backends.torch import nested, private, shards
from stillsame.backends.torch.arrays import dtype_name
from stillsame.backends.torch.state.generators import GENERATORS, is_generator
from stillsame.portable import reachable
from stillsame.portable.framework import Framework, RegisteredTensor
from stillsame.portable.nested import has_user_fields
from stillsame.portable.reachable import CONTAINERS as CONTAINERS
from stillsame.portable.reachable import (
    DEEPEST_OBJECT,
    LONGEST_CONTAINER,
    modules_behind,
    references,
)

_TABLES = frozenset({dict, OrderedDict, set})
_ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None), torch.dtype, torch.device, torch.Size})


def is_plain_object(value: object) -> bool:
    """An object whose attributes are worth looking into."""
    others = (type, ModuleType, enum.Enum, torch.Tensor, np.ndarray)
    if isinstance(value, nn.Module):  # also one whose class was made by exec, and names no file
        return True
    return not isinstance(value, others) and has_user_fields(value) and hasattr(value, "__dict__")


@functools.lru_cache(maxsize=1024)
def _slots_of_class(kind: type) -> tuple[MemberDescriptorType, ...]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(slot for base in bases for slot in vars(base).values() if type(slot) is MemberDescriptorType)


def slot_values(value: object) -> dict[MemberDescriptorType, Any] | None:
    """What an object holds in `__slots__`, where `vars` does not show it. None if it has no slots."""
    kind: Any = type(value)
    slots = _slots_of_class(kind)
    if not slots or isinstance(value, torch.Tensor) or not has_user_fields(value):
        return None
    found = {}
    for slot in slots:
        with suppress(AttributeError):  # not assigned yet
            found[slot] = slot.__get__(value)
    return found


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Those that hold the values of a wrapper subclass, as torchao's weights are. Else the tensor itself."""
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return [tensor]
    held = (value for value in vars(tensor).values() if isinstance(value, torch.Tensor))
    return [part for value in held for part in inner_tensors(value)] or [tensor]


def _keeps_more_than_values(value: object) -> bool:
    """A library's own class of parameter, which may hold scales and change them as it runs."""
    foreign = isinstance(value, nn.Parameter) and not type(value).__module__.startswith("torch.")
    return foreign and isinstance(value, torch.Tensor) and inner_tensors(value)[0] is value


def attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds beside its registered parameters, buffers, children and hooks."""
    if isinstance(module, torch.jit.ScriptModule):
        parameters, buffers, _ = private.registered(module)
        found = private.script_attributes(module)
        skipped = private.MODULE_INTERNALS | parameters.keys() | buffers.keys()
    else:
        found, skipped = private.without_device_map(module), private.MODULE_INTERNALS
    return {
        name: value
        for name, value in found.items()
        if name not in skipped and not name.startswith(private.FSDP_INTERNALS)
    }


class TorchModules(Framework):
    """What the shared walkers need to look into a torch model."""

    name = title = "torch"
    module_type, tensor_type, generator_type = nn.Module, torch.Tensor, GENERATORS

    def leaves(self, value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
        return nested.leaves(value, path, into_callables=False)

    def dtype(self, tensor: torch.Tensor) -> str:
        return dtype_name(tensor.dtype)

    def device(self, tensor: torch.Tensor) -> str:
        return str(tensor.device)

    def memory(self, tensor: torch.Tensor) -> int:
        if nn.parameter.is_lazy(tensor) or not tensor.numel() or not (storage := private.storage_key(tensor)):
            return id(tensor)
        return hash((storage, shards.local(tensor).storage_offset(), tensor.numel()))

    def is_inference(self, tensor: torch.Tensor) -> bool:
        return not nn.parameter.is_lazy(tensor) and tensor.is_inference()

    def unwrapped(self, module: nn.Module) -> nn.Module:
        return private.unwrapped(module)

    def layer_type(self, module: nn.Module) -> str:
        if shards.is_fully_sharded(module):  # it is given a class of its own, with FSDP before the name
            return type(module).__name__.removeprefix("FSDP")
        return (
            str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else type(module).__name__
        )

    def children(self, module: nn.Module) -> dict[str, nn.Module]:
        return private.submodules(module)

    def held(self, module: nn.Module) -> dict[str, RegisteredTensor]:
        parameters, buffers, unsaved = private.registered(module)
        return {
            name: RegisteredTensor(
                tensor,
                role,
                saved=name not in unsaved,
                trainable=role == "parameter" and tensor is not None and tensor.requires_grad,
                lazy=nn.parameter.is_lazy(tensor),
            )
            for role, tensors in (("parameter", parameters), ("buffer", buffers))
            for name, tensor in tensors.items()
        }

    def attributes(self, module: nn.Module) -> dict[str, Any]:
        return attributes(module)

    def hook_tables(self, module: nn.Module) -> dict[str, Any]:
        return {} if isinstance(module, torch.jit.ScriptModule) else super().hook_tables(module)

    def hooks(self, holder: Any) -> Iterator[tuple[str, int, Any]]:
        return private.hooks_of(holder)

    def is_training(self, module: nn.Module) -> bool:
        return getattr(module, "training", False)


TORCH = TorchModules()


def outermost_modules(model: object) -> dict[str, nn.Module]:
    """With any wrappers still on."""
    return {"": model} if isinstance(model, nn.Module) else modules_behind(nn.Module, is_plain_object, model)


def named_modules(model: object) -> dict[str, nn.Module]:
    """Each module once, by path, including those kept in plain lists and dicts."""
    return reachable.named_modules(TORCH, model)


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
        elif _keeps_more_than_values(value):
            inner.append(vars(value))
        elif is_plain_object(value) and not is_generator(value) and depth < DEEPEST_OBJECT:
            inner.append(vars(value))
            # FSDP's bookkeeping is deep, and is of use only if all of it is put back.
            depth += not str(type(value).__module__).startswith("torch.distributed.fsdp")
        if depth < DEEPEST_OBJECT and (slots := slot_values(value)):
            inner += slots.values()
            depth += not hasattr(value, "__dict__")
        found[id(value)] = value
        queue.extend((item, depth) for item in inner)
    return list(found.values())
