"""Lists what each module holds, and moves such a value into another model."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from stillsame.backends.torch import nested, private, shards
from stillsame.backends.torch.arrays import rounded, view_of
from stillsame.backends.torch.state import device_maps, generators
from stillsame.backends.torch.state.reachable import TORCH, inner_tensors
from stillsame.core.state import Attribute, AttributePair, ModelState
from stillsame.core.values import Label, Opaque, Tree, join
from stillsame.portable import attributes

layer_type = TORCH.layer_type


def take_model_state(modules: dict[str, nn.Module]) -> ModelState:
    found, offloaded = [], device_maps.offloaded(modules.values())
    for value, facts in attributes.attributes_in(TORCH, modules):
        if slot := offloaded.get((id(modules[facts["module"]]), facts["name"])):
            value = device_maps.Stored.of(value, slot)
        # The model moves on, so the attribute keeps its own containers and generator states.
        frozen = nested.mapped(_frozen, value, into_callables=False)
        found.append(Attribute(**facts, read=functools.partial(_read, frozen), handle=frozen))
    types = {path: layer_type(module) for path, module in modules.items()}
    return ModelState({attribute.path: attribute for attribute in found}, types)


def detached(attribute: Attribute) -> Attribute:
    """With tensors of its own, so that it keeps its values when the model's are overwritten."""

    def own(path: str, leaf: Any) -> Any:
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else _frozen(path, leaf)

    copied = nested.mapped(own, attribute.handle, into_callables=False)
    return replace(attribute, handle=copied, read=functools.partial(_read, copied))


def _frozen(_: str, leaf: Any) -> Any:
    return copy.deepcopy(leaf) if isinstance(leaf, np.ndarray) or generators.is_generator(leaf) else leaf


def _read(value: Any, round_to: str | None) -> Tree:
    tree: Tree = {}
    for path, kind, leaf in attributes.comparable_leaves(TORCH, value, generators.state_of):
        if kind != "value":
            tree[path] = Label(leaf) if kind == "label" else Opaque(leaf)
        elif isinstance(leaf, torch.Tensor) and not nn.parameter.is_lazy(leaf):
            for inner, part in _readable(device_maps.loaded(leaf)).items():
                tree[join(path, inner)] = view_of(rounded(part.detach(), round_to))
        else:
            tree[path] = view_of(leaf)
    return tree


def _readable(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """A wrapper subclass has no memory of its own to read."""
    parts = inner_tensors(tensor)
    if parts[0] is tensor or tensor.layout != torch.strided:
        return {"": tensor}
    if type(tensor).dequantize is not torch.Tensor.dequantize:
        return _readable(tensor.dequantize())
    return {f"[{number}]": part for number, part in enumerate(parts)}


def transplant(
    pair: AttributePair, modules: dict[str, nn.Module], convert: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Give a module the other model's value, converted to suit this one."""
    *route, name = pair.attribute.name.split(".")
    holder = functools.reduce(getattr, route, modules[pair.attribute.module])
    if name == "forward" and (name := private.forward_slot(holder)) != "forward" and pair.a is None:
        vars(holder)[name] = MethodType(type(holder).forward, holder)
        return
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

    value = nested.mapped(own, pair.a.handle, into_callables=False)
    if isinstance(value, np.ndarray) and isinstance(present, torch.Tensor):  # made by the core
        value = torch.from_numpy(value).to(present)
    if isinstance(value, torch.Tensor) and isinstance(present, torch.Tensor):
        if present.is_meta and (slot := device_maps.offloaded(modules.values()).get((id(holder), name))):
            slot.overlay(value)
        value = value.to(present.device)
    if pair.a.role == "hook":
        present.clear()
        present.update({-1 - number: hook for number, hook in enumerate(value)})
    elif not isinstance(holder, nn.Module) or name in private.submodules(holder):  # setattr would refuse
        vars(holder)[name] = value
    elif isinstance(value, torch.Tensor) and name in private.registered(holder)[0]:
        setattr(holder, name, nn.Parameter(value, requires_grad=getattr(present, "requires_grad", False)))
    else:
        setattr(holder, name, value)
