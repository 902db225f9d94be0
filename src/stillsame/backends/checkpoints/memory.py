"""The tensors of a live model, a state dict, or a training checkpoint that nests some."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from stillsame.backends.torch.arrays import dtype_name, view_of
from stillsame.core.limits import DEEPEST, is_too_deep
from stillsame.core.tensors import Checkpoint, LazyTensor, NamedTensors, Values
from stillsame.core.values import Array, join
from stillsame.errors import UsageError
from stillsame.wording import listing

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def state_dicts_in(content: object, label: str) -> dict[str, Checkpoint]:
    """By the entry that nests each, or under "" for a model or a bare state dict."""
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    if is_too_deep(content):
        raise UsageError(f"{label} is nested over the limit of {DEEPEST} levels. Save the state_dict alone.")
    if not isinstance(content, Mapping) or not any(map(_is_tensor, _flat(content).values())):
        raise UsageError(f"{label} holds no state_dict. Write it with torch.save(model.state_dict(), path).")
    entries = dict(_entries(content, ""))
    # Without dots, the nested dicts may be the layers of one model, as in JAX.
    is_tree = not any("." in str(name) for state in entries.values() for name in state)
    if not entries or (is_tree and all(map(_is_tensor, _flat(content).values()))):
        entries = {"": content}
    rest = [str(name) for name in content if not any(f"{e}.".startswith(f"{name}.") for e in entries)]
    notes = [f"These entries of {label} are no state dict, and were left out: {listing(rest)}."]
    return {
        entry: _checkpoint(_flat(state), label, notes if entry and rest else [])
        for entry, state in entries.items()
    }


def weights_of(model: torch.nn.Module, label: str) -> Checkpoint:
    state = _flat(model)
    buffers = {key: b for key, b in model.named_buffers(remove_duplicate=False) if key not in state}
    # transformers lists here what its older versions saved, such as causal masks.
    ignores = tuple(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
    return replace(_checkpoint(state | buffers, label, []), unsaved=frozenset(buffers), ignores=ignores)


def _entries(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Beside a nested state dict, a lone tensor is a loss or a generator's state, unless it is a weight."""
    if isinstance(value, torch.nn.Module):
        yield path, value.state_dict()
    elif isinstance(value, Mapping) and "param_groups" not in value:  # which an optimizer's has
        if any(_is_weight(name, item) for name, item in value.items()):
            yield path, value
        else:
            for name, item in value.items():
                yield from _entries(item, join(path, str(name)))
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield from _entries(item, join(path, str(number)))


def _is_weight(name: object, item: Any) -> bool:
    return _is_tensor(item) and ("." in str(name) or ("float" in str(item.dtype) and len(item.shape) > 0))


def _is_tensor(item: object) -> bool:
    if isinstance(item, np.ndarray):
        return item.dtype.kind in "biufc" or "float" in item.dtype.name
    return isinstance(item, torch.Tensor) or hasattr(item, "__dlpack__")


def _flat(value: Any, path: str = "") -> dict[str, Any]:
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if not isinstance(value, Mapping | list | tuple) or (
        isinstance(value, Mapping) and "param_groups" in value
    ):
        return {path: value}
    flat: dict[str, Any] = {}
    for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        inner = _flat(item, join(path, str(name)))
        if twice := flat.keys() & inner.keys():
            raise UsageError(f"Two entries of a checkpoint are both named {min(twice)}. Rename one.")
        flat |= inner
    return flat


def _checkpoint(items: dict[str, Any], label: str, notes: list[str]) -> Checkpoint:
    tensors: NamedTensors = {}
    unreadable, others = [], []
    for key, item in items.items():
        if isinstance(item, int | float) and "_extra_state" in key:  # a layer's own, unlike an epoch
            tensors[key] = LazyTensor.of(np.asarray(float(item)))
        elif not _is_tensor(item):
            others.append(key)
        elif not isinstance(item, torch.Tensor):
            tensors[key] = _of_array(np.asarray(item))
        elif torch.nn.parameter.is_lazy(item):
            unreadable.append(key)
            tensors[key] = LazyTensor.of(np.empty(0, np.float32))
        else:
            tensors[key] = _of_tensor(item.detach())
            if item.is_meta or not (_is_plain(item) or _can_be_made_dense(item)):
                unreadable.append(key)
    if others:
        notes = [*notes, f"These entries of {label} are no tensors, and were left out: {listing(others, 3)}."]
    return Checkpoint(tensors, unreadable, notes)


def _of_array(array: Values) -> LazyTensor:
    native = array.dtype.kind in "biufc" and array.dtype.isbuiltin != 2  # not bfloat16, as JAX has it
    return LazyTensor.of(array if native else array.astype(np.float32), array.dtype.name)


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided
    return type(tensor) in _PLAIN and not special


def _can_be_made_dense(tensor: torch.Tensor) -> bool:
    """Not a shard of a larger tensor, nor a sparse one that is too large."""
    leaf = view_of(tensor)
    return isinstance(leaf, Array) and leaf.data.shape == tensor.shape


def _of_tensor(tensor: torch.Tensor) -> LazyTensor:
    shape, dtype, plain = tuple(tensor.shape), dtype_name(tensor.dtype), _is_plain(tensor)
    width = tensor[0].numel() if plain and tensor.ndim and len(tensor) else 1

    @cache
    def dense() -> Values:
        return numpy_values(tensor).reshape(-1)

    def read(start: int, stop: int) -> Values:
        if not plain:
            values = dense()
            if stop == len(values):  # or a whole model would end up dequantised in memory
                dense.cache_clear()
            return values[start:stop]
        if tensor.is_contiguous():
            return numpy_values(tensor.view(-1)[start:stop])
        first = start // width  # only the rows that are asked for are copied
        rows = tensor[first : -(-stop // width)].reshape(-1)
        return numpy_values(rows[start - first * width : stop - first * width])

    held = plain and tensor.numel() and not tensor.is_meta
    identity = (tensor.device, tensor.data_ptr(), shape, tensor.stride(), dtype) if held else object()
    return LazyTensor(shape, dtype, read, identity)


def numpy_values(tensor: torch.Tensor) -> Values:
    if dtype_name(tensor.dtype).startswith(("float4", "bits")):  # packed, so compared as bytes
        tensor = tensor.view(torch.uint8)
    leaf = view_of(tensor.float() if tensor.dtype == torch.float16 else tensor)
    if not isinstance(leaf, Array):
        raise UsageError(f"A checkpoint holds {leaf}. Convert it to a plain tensor.")
    return leaf.data.astype(np.float32) if leaf.data.dtype == np.float16 else leaf.data
