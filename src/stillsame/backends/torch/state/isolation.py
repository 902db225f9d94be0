"""Gives a model tensors of its own, so that it can be moved, loaded into or trained without harm."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.state.reachable import slot_values
from stillsame.backends.torch.state.snapshot import Snapshot


def isolate(snapshot: Snapshot, uncopied: Collection[int | None] = ()) -> None:
    """Replace every tensor by a copy, keeping ties and shared memory. The snapshot undoes it.

    A parameter whose storage key is in `uncopied` becomes a new object on the same memory.
    """
    memo: dict[int, Any] = {}
    copies = {
        id(tensor): _copy(tensor, None if uncopied and private.storage_key(tensor) in uncopied else memo)
        for tensor in snapshot.tensors
    }
    for own in map(vars, copies.values()):  # a parameter may hold its scales as attributes
        own.update({name: copies.get(id(value), value) for name, value in own.items()})
    _swap_in(snapshot, copies)
    isolate_native_objects(snapshot)


def move_to_cpu(snapshot: Snapshot) -> None:
    """Unlike `model.cpu()`, it takes plain attributes along, and leaves the model's own tensors alone."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        data = tensor.detach().cpu()
        return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data

    _swap_in(snapshot, {id(t): moved(t) for t in snapshot.tensors if not (t.is_cpu or t.is_meta)})


def isolate_native_objects(snapshot: Snapshot) -> None:
    """Such as a quantised layer's packed weights, whose bias a state dict and `deepcopy` hand on uncopied."""
    native = [value for value in snapshot.objects if type(value) is torch.ScriptObject]
    if native:
        _swap_in(snapshot, {id(value): private.copy_of_script_object(value) for value in native})


def _swap_in(snapshot: Snapshot, copies: dict[int, Any]) -> None:
    def swapped(value: Any) -> Any:
        if isinstance(value, tuple):
            items = [swapped(item) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return copies.get(id(value), value)

    for holder in snapshot.objects:
        if isinstance(holder, torch.jit.ScriptModule):
            for name, value in private.script_attributes(holder).items():
                if (new := swapped(value)) is not value:
                    private.set_script_attribute(holder, name, new)
        elif isinstance(holder, dict | list | deque) and holder:
            for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                if (new := swapped(value)) is not value:
                    holder[key] = new
        for slot, value in (slot_values(holder) or {}).items():
            if (new := swapped(value)) is not value:
                slot.__set__(holder, new)


def _copy(tensor: torch.Tensor, memo: dict[int, Any] | None) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        return copy.deepcopy(tensor, memo) if isinstance(tensor, nn.Parameter) else _empty_buffer(tensor)
    # Not the tensor itself: deepcopy refuses computed tensors, and splits parameters that share memory.
    with torch.inference_mode(tensor.is_inference()):
        data = tensor.data if memo is None else copy.deepcopy(tensor.detach(), memo)
        if isinstance(tensor, nn.Parameter) and type(data) is torch.Tensor:
            data = private.as_parameter_like(tensor, data)
        elif tensor.is_leaf:
            data.requires_grad = tensor.requires_grad
    vars(data).update({name: value for name, value in vars(tensor).items() if name not in vars(data)})
    return data


def _empty_buffer(tensor: Any) -> torch.Tensor:
    kind: Any = nn.parameter.UninitializedBuffer
    buffer: torch.Tensor = kind(device=tensor.data.device, dtype=tensor.data.dtype)
    return buffer
