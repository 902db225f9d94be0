"""Lists what each module holds, and moves such a value into another model."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from stillsame.backends.torch import nested, private, shards
from stillsame.backends.torch.arrays import rounded, view_of
from stillsame.backends.torch.state import generators, reachable
from stillsame.core.state import Attribute, AttributePair, ModelState, Role
from stillsame.core.values import Label, Opaque, Tree, join
from stillsame.portable.reachable import closure_of

_DEEPEST_OBJECT = 2


def take_model_state(modules: dict[str, nn.Module]) -> ModelState:
    # A module in a plain list is in no state dict, and so nothing in it is.
    registered = set(map(id, modules[""].modules() if "" in modules else modules.values()))
    found = [
        attribute
        for path, m in modules.items()
        for attribute in _attributes(path, m, saved=id(m) in registered)
    ]
    saved = {
        _view(tensor)
        for attribute in found
        if attribute.saved
        for tensor in nested.tensors(attribute.handle).values()
    }
    attributes = {attribute.path: attribute for attribute in found}
    for attribute in found:
        if attribute.holds_tensors and not attribute.saved:
            views = [_view(tensor) for tensor in nested.tensors(attribute.handle).values()]
            attributes[attribute.path] = replace(
                attribute, mirrors_saved=bool(views) and saved.issuperset(views)
            )
    return ModelState(attributes, {path: layer_type(module) for path, module in modules.items()})


def layer_type(module: nn.Module) -> str:
    if shards.is_fully_sharded(module):  # it is given a class of its own, with FSDP before the name
        return type(module).__name__.removeprefix("FSDP")
    return str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else type(module).__name__


def _attributes(path: str, module: nn.Module, *, saved: bool) -> Iterator[Attribute]:
    parameters, buffers, unsaved = private.registered(module)
    for name, value in parameters.items():
        yield _attribute(path, name, value, "parameter", saved=saved)
    for name, value in buffers.items():
        yield _attribute(path, name, value, "buffer", saved=saved and name not in unsaved)
    yield _attribute(path, "training", getattr(module, "training", False), "mode")
    for name, value in _settings(reachable.attributes(module)):
        yield _attribute(path, name, value, _role(value))
    if not isinstance(module, torch.jit.ScriptModule):
        for name in private.FORWARD_HOOKS:
            yield _attribute(path, name, list(getattr(module, name).values()), "hook")


def _settings(found: dict[str, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """An object such as a config is opened, so that one of its fields can take the blame."""
    for name, value in found.items():
        opened = reachable.is_plain_object(value) and not isinstance(value, reachable.CONTAINERS)
        if isinstance(value, nn.Module):
            continue
        if opened and not callable(value) and not generators.is_generator(value):
            if depth < _DEEPEST_OBJECT:
                yield from _settings(vars(value), join(prefix, name), depth + 1)
        else:
            yield join(prefix, name), value


def _role(value: Any) -> Role:
    if generators.is_generator(value):
        return "generator"
    if callable(value):
        return "method"
    arrays = (isinstance(leaf, torch.Tensor | np.ndarray) for _, leaf in nested.leaves(value))
    return "tensor" if any(arrays) else "setting"


def _attribute(module: str, name: str, value: Any, role: Role, *, saved: bool = False) -> Attribute:
    # The model moves on after the census, so the slot keeps its own containers and generator states.
    frozen = nested.mapped(_frozen, value)
    identity = _view(value) if isinstance(value, torch.Tensor) else None
    inference = any(not nn.parameter.is_lazy(t) and t.is_inference() for t in nested.tensors(frozen).values())
    return Attribute(module, name, role, saved, functools.partial(_read, frozen), frozen, identity, inference)


def _view(tensor: torch.Tensor) -> int:
    """Equal for tensors that show the same memory."""
    if nn.parameter.is_lazy(tensor) or not tensor.numel() or not (storage := private.storage_key(tensor)):
        return id(tensor)
    return hash((storage, shards.local(tensor).storage_offset(), tensor.numel()))


def detached(attribute: Attribute) -> Attribute:
    """With tensors of its own, so that it keeps its values when the model's are overwritten."""
    copied = nested.map_tensors(lambda tensor: tensor.detach().clone(), attribute.handle)
    return replace(attribute, handle=copied, read=functools.partial(_read, copied))


def _frozen(_: str, leaf: Any) -> Any:
    return copy.deepcopy(leaf) if isinstance(leaf, np.ndarray) or generators.is_generator(leaf) else leaf


def _read(value: Any, round_to: str | None, path: str = "", depth: int = 0) -> Tree:
    tree: Tree = {}
    for leaf_path, leaf in nested.leaves(value, path):
        if generators.is_generator(leaf):
            tree.update(_read(generators.state_of(leaf), None, leaf_path, depth))
        elif isinstance(leaf, weakref.ref | nn.Module):
            tree[leaf_path] = Opaque(type(leaf).__name__)
        elif callable(leaf) and not isinstance(leaf, type):
            name, fields = callable_parts(leaf)
            tree[leaf_path] = Label(name)
            if depth < _DEEPEST_OBJECT:
                tree.update(_read(fields, round_to, leaf_path, depth + 1))
        elif isinstance(leaf, torch.Tensor) and not nn.parameter.is_lazy(leaf):
            tree[leaf_path] = view_of(rounded(leaf.detach(), round_to))
        else:
            tree[leaf_path] = view_of(leaf)
    return tree


def callable_parts(function: Any) -> tuple[str, dict[str, Any]]:
    """A function's name, and the values that it has captured."""
    if isinstance(function, functools.partial):
        name, fields = callable_parts(function.func)
        return name, {**fields, "args": function.args, **function.keywords}
    if isinstance(function, MethodType):
        return callable_parts(function.__func__)
    if isinstance(function, FunctionType):
        name = function.__qualname__.rpartition("<locals>.")[2]
        if name == "<lambda>":
            name = f"a lambda from line {function.__code__.co_firstlineno}"
        return name, closure_of(function)
    fields = dict(vars(function)) if reachable.is_plain_object(function) else {}
    return getattr(function, "__name__", type(function).__name__), fields


def transplant(
    pair: AttributePair, modules: dict[str, nn.Module], convert: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Give a module the other model's value, converted to suit this one."""
    *route, name = pair.attribute.name.split(".")
    holder = functools.reduce(getattr, route, modules[pair.attribute.module])
    if pair.a is None:
        vars(holder).pop(name, None)
        return
    present: Any = getattr(holder, name, None)
    if shards.is_sharded(present) and isinstance(pair.a.handle, torch.Tensor):
        shards.overwrite(present, pair.a.handle.detach())
        return

    def own(path: str, leaf: Any) -> Any:
        if isinstance(leaf, MethodType) and isinstance(leaf.__self__, nn.Module) and not route:
            return MethodType(leaf.__func__, holder) if isinstance(holder, type(leaf.__self__)) else leaf
        if isinstance(leaf, torch.Tensor):
            with torch.inference_mode(leaf.is_inference()):
                return convert(leaf.detach().clone())
        return _frozen(path, leaf)

    value = nested.mapped(own, pair.a.handle)
    if isinstance(value, np.ndarray) and isinstance(present, torch.Tensor):  # made by the core
        value = torch.from_numpy(value).to(present)
    if pair.a.role == "hook":
        present.clear()
        present.update({-1 - number: hook for number, hook in enumerate(value)})
    elif not isinstance(holder, nn.Module) or name in private.submodules(holder):  # setattr would refuse
        vars(holder)[name] = value
    elif isinstance(value, torch.Tensor) and name in private.registered(holder)[0]:
        setattr(holder, name, nn.Parameter(value, requires_grad=getattr(present, "requires_grad", False)))
    else:
        setattr(holder, name, value)
