"""Describes torch's modules and tensors as plain data, without running one or reading a value."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.arrays import dtype_name
from stillsame.backends.torch.state import device_maps
from stillsame.backends.torch.state.reachable import TORCH
from stillsame.core.capabilities.summary import LayerSpec, TensorSpec, WeightPlacement, WeightSpec


def layer_specs(modules: dict[str, nn.Module]) -> dict[str, LayerSpec]:
    offloaded = device_maps.offloaded(modules.values())
    paths = {id(module): path for path, module in modules.items()}

    def layer(module: nn.Module) -> LayerSpec:
        children = (id(private.unwrapped(child)) for child in private.submodules(module).values())
        return LayerSpec(
            TORCH.layer_type(module),
            TORCH.is_training(module),
            [paths[child] for child in children if child in paths],
            _weights(module, offloaded),
            {name: _arrays_in(value) for name, value in TORCH.attributes(module).items()},
        )

    return {path: layer(module) for path, module in modules.items()}


def _weights(module: nn.Module, offloaded: dict[tuple[int, str], device_maps.Slot]) -> dict[str, WeightSpec]:
    def spec(name: str, tensor: torch.Tensor) -> TensorSpec:
        slot = offloaded.get((id(module), name))
        return replace(placed_spec(tensor), device=str(slot.device)) if slot else placed_spec(tensor)

    return {
        name: WeightSpec(spec(name, held.tensor), held.role == "parameter", held.trainable, held.saved)
        for name, held in TORCH.held(module).items()
        if held.tensor is not None
    }


def _arrays_in(value: object) -> list[TensorSpec]:
    return [
        placed_spec(leaf) if isinstance(leaf, torch.Tensor) else TensorSpec.of(leaf.shape, leaf.dtype.name)
        for _, leaf in nested.leaves(value)
        if isinstance(leaf, torch.Tensor | np.ndarray)
    ]


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    """Its shape and dtype alone."""
    if nn.parameter.is_lazy(tensor):
        return TensorSpec((), dtype_name(tensor.dtype), None)
    return TensorSpec(_shape(tensor), dtype_name(tensor.dtype), tensor.numel())


def placed_spec(tensor: torch.Tensor) -> TensorSpec:
    return replace(spec_of(tensor), device=str(tensor.device), identity=_identity(tensor))


def _shape(tensor: torch.Tensor) -> tuple[int | None, ...]:
    if not tensor.is_nested:
        return tuple(tensor.shape)
    rows = [row.shape for row in tensor.unbind()]
    return len(rows), *(axis[0] if len(set(axis)) == 1 else None for axis in zip(*rows, strict=True))


def _identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors, whether they are one object or two over the same memory."""
    if nn.parameter.is_lazy(tensor) or tensor.is_nested or not tensor.numel():
        return id(tensor)
    key = private.storage_key(tensor)
    return id(tensor) if key is None else (key, tensor.storage_offset(), tensor.numel(), tensor.dtype)


def placement_of(modules: dict[str, nn.Module]) -> WeightPlacement:
    offloaded = device_maps.offloaded(modules.values())
    return WeightPlacement.of(
        [w for module in modules.values() for w in _weights(module, offloaded).values()]
    )


def dtype_for(tensor: torch.Tensor, placement: WeightPlacement) -> torch.dtype:
    """The one in which an input matches the weights."""
    dtype: torch.dtype = getattr(torch, placement.dtype_for(spec_of(tensor)))
    return dtype
