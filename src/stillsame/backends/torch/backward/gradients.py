"""Starts a backward pass, and gathers the gradients of parameters and inputs."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from stillsame.backends.torch import nested, private, shards
from stillsame.backends.torch.arrays import dtype_name, view_of
from stillsame.backends.torch.run import calling
from stillsame.core.capabilities.differentiation import INPUTS, PARAMETERS, WEIGHTS, Wanted
from stillsame.core.padding import Padding
from stillsame.core.run import Call, CallKey
from stillsame.core.runner import Inputs
from stillsame.core.values import Array, Tree, join, within


def pull_back(outputs: Any, padding: Padding, wanted: Wanted) -> None:
    """Through `backward`, as training does: `autograd.grad` passes some hooks and checkpoints by."""
    tensors = {p: t for p, t in nested.tensors(outputs).items() if t.is_floating_point() and not t.is_nested}
    seen: Counter[tuple[int, ...]] = Counter()
    starts = []
    with private.without_modes():
        for path, tensor in tensors.items():
            spot = wanted.spots.get(path)
            seen[shape := spot.whole if spot else tuple(tensor.shape)] += 1
            draws = np.random.default_rng(zlib.crc32(repr((shape, seen[shape])).encode()))
            direction = np.asarray(draws.integers(-127, 128, shape) / 128)  # exact in every dtype
            if (keep := padding.keep(Array(direction, ""))) is not None:
                direction = direction * keep
            if tensor.requires_grad:
                own = np.asarray(wanted.weight * (spot.cut(direction) if spot else direction))
                start = torch.from_numpy(own).to(device=tensor.device, dtype=tensor.dtype)
                start = start * shards.gathered(tensor).detach().isfinite()
                if shards.is_sharded(tensor):
                    start = shards.sharded_like(start, tensor, summed=True)
                starts.append((tensor, start))
    if starts:
        torch.autograd.backward([tensor for tensor, _ in starts], [start for _, start in starts])


def values_of(tensor: torch.Tensor) -> NDArray[Any]:
    with private.without_modes():
        tensor = shards.gathered(tensor)
        leaf = view_of(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)
    if not isinstance(leaf, Array):
        raise TypeError(f"a gradient is {leaf}")
    return leaf.data


class Gradients:
    def __init__(self, modules: dict[str, nn.Module], wanted: Wanted) -> None:
        self._wanted, self._inputs = wanted, list[torch.Tensor]()
        self.follow(modules)
        for parameter in self._parameters.values():
            parameter.grad = None
        # Read before any widening or perturbation, so that both sides sort by the same values.
        pooled = [values_of(self._parameters[name]).ravel() for name in wanted.by_value]
        self._places = np.unique(np.concatenate(pooled), return_inverse=True)[1] if pooled else None

    def follow(self, modules: dict[str, nn.Module]) -> None:
        """Take the gradients of the parameters that the modules hold now."""
        self._parameters = {
            join(path, name): parameter
            for path, module in modules.items()
            for name, parameter in private.registered(module)[0].items()
            if parameter is not None
        }

    def watching(self, model: Any, inputs: Inputs) -> Inputs:
        """The inputs, with a gradient asked of each float that is not a mask."""
        named = nested.tensors(calling.by_name(model, inputs))
        masks = {id(tensor) for path, tensor in named.items() if "mask" in path.lower()}

        def watch(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point() or id(tensor) in masks or tensor.layout != torch.strided:
                return tensor
            self._inputs.append(tensor.detach().requires_grad_())
            return self._inputs[-1].clone()  # a leaf may not be written into

        return Inputs(*nested.map_tensors(watch, (inputs.args, dict(inputs.kwargs))))

    def unreached(self) -> frozenset[str]:
        return frozenset(name for name in self._wanted.by_name if not _of(self._parameters[name]).any())

    def fill_in(self, root: Call, swapped: Mapping[CallKey, Tree]) -> None:
        """Give each call the gradients of the parameters that only it uses, and the root all of them."""
        found = {name: _of(self._parameters[name]) for name in self._wanted.by_name}
        holders = Counter(map(id, self._parameters.values()))
        calls = list(root.walk())[1:]
        times = Counter(call.key.path for call in calls)
        repeated = [path for path, count in times.items() if count > 1]
        exclusive = [
            name
            for name in found
            if holders[id(self._parameters[name])] == 1 and not any(within(name, path) for path in repeated)
        ]
        for call in reversed(calls):  # inner calls first, so that a swapped result reaches those around it
            names = [name for name in exclusive if within(name, call.key.path)]
            if names and call.outputs is not None:
                call.outputs[WEIGHTS] = self._joined([found[name] for name in names], names[0])
                if isinstance(new := swapped.get(call.key, {}).get(WEIGHTS), Array):
                    ends = np.cumsum([found[name].size for name in names])
                    found.update(zip(names, np.split(new.data, ends[:-1]), strict=True))
        parts = list(found.values())
        if self._places is not None:
            pooled = np.concatenate([_of(self._parameters[name]) for name in self._wanted.by_value])
            parts.append(np.bincount(self._places, pooled).astype(pooled.dtype))
        root.outputs = {}
        if parts:
            root.outputs[PARAMETERS] = self._joined(parts, (*self._wanted.by_name, *self._wanted.by_value)[0])
        if self._inputs:
            data = np.concatenate([_of(tensor) for tensor in self._inputs])
            root.outputs[INPUTS] = Array(data, dtype_name(self._inputs[0].dtype))

    def _joined(self, parts: list[NDArray[Any]], first: str) -> Array:
        return Array(np.concatenate(parts), dtype_name(self._parameters[first].dtype))


def _of(tensor: torch.Tensor) -> NDArray[Any]:
    with private.without_modes():
        return values_of(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad).ravel()
