"""Models that are spread over several devices, or whose weights are offloaded to the CPU or to disk.

An offloaded parameter is a meta tensor, which a hook of accelerate's fills for the length of each call.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import optree
import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.errors import NotApplicable
from stillsame.portable.pretrained import placed_like


class Slot(NamedTuple):
    """Where the values of one offloaded tensor are."""

    hook: Any
    key: str

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.hook.execution_device is None else self.hook.execution_device)

    def overlay(self, values: torch.Tensor) -> None:
        """For one run, whose snapshot undoes it. What is on disk is never written."""
        self.hook.weights_map = ChainMap({self.key: values}, self.hook.weights_map)


class Stored(private.Valueless):
    """An offloaded tensor, which is read each time that it is used, so that they are never all in memory."""

    store: Any
    key: str

    @classmethod
    def of(cls, empty: torch.Tensor, slot: Slot) -> torch.Tensor:
        stored: Any = cls.like(empty)
        stored.store, stored.key = slot.hook.weights_map, slot.key
        made: torch.Tensor = stored
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = optree.tree_map(loaded, (args, kwargs or {}))  # type: ignore[arg-type]
        return func(*args, **kwargs)


def loaded(value: Any) -> Any:
    return value.store[value.key].detach().to("cpu", value.dtype) if isinstance(value, Stored) else value


class _Unwatched(ChainMap[str, torch.Tensor]):
    """Loading a weight, and casting it to the model's dtype, is no part of the model's arithmetic."""

    dtypes: dict[str, torch.dtype]

    def __getitem__(self, key: str) -> torch.Tensor:
        with private.without_modes():
            values = super().__getitem__(key)
            return values.to(self.dtypes.get(key, values.dtype))


def load_unwatched(modules: Collection[nn.Module]) -> None:
    """Until a snapshot is restored, no mode sees weights being loaded."""
    holders = {id(module): module for module in modules}
    for (holder, name), (hook, key) in offloaded(modules).items():
        if not isinstance(hook.weights_map, _Unwatched):
            hook.weights_map = _Unwatched(hook.weights_map)
            hook.weights_map.dtypes = {}
        hook.weights_map.dtypes[key] = getattr(holders[holder], name).dtype


def is_dispatched(modules: Iterable[nn.Module]) -> bool:
    return any(map(private.device_hooks, modules))


def offloaded(modules: Iterable[nn.Module]) -> dict[tuple[int, str], Slot]:
    """By the id of the module that holds the tensor, and its name there."""
    return dict(item for module in modules for item in _slots(module))


def _slots(module: nn.Module) -> Iterator[tuple[tuple[int, str], Slot]]:
    for hook in (hook for hook in private.device_hooks(module) if hook.offload):
        for path, inner in module.named_modules() if hook.place_submodules else [("", module)]:
            parameters, buffers, _ = private.registered(inner)
            for name, tensor in {**parameters, **buffers}.items():
                if tensor is not None and tensor.is_meta:
                    yield (id(inner), name), Slot(hook, f"{path}.{name}".removeprefix("."))


def is_offloaded(model: object) -> bool:
    return isinstance(model, nn.Module) and bool(offloaded(model.modules()))


def require_in_memory(model: object, step: str) -> None:
    if is_offloaded(model):
        raise NotApplicable(f"some weights are offloaded, and {step} needs them all in memory")


def is_spread(model: nn.Module) -> bool:
    devices = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    return len(devices) > 1 or is_dispatched(model.modules())


def spread_like(model: nn.Module, new: nn.Module) -> nn.Module:
    """A new instance, on the model's devices, with the hooks that carry values between them."""
    if is_dispatched(new.modules()):
        return new
    placed_like(model, new)
    if is_dispatched(model.modules()) and (device_map := getattr(model, "hf_device_map", None)):
        from accelerate import dispatch_model  # type: ignore[import-untyped]

        skipped = next((hook.skip_keys for hook in private.device_hooks(model)), None)
        dispatch_model(new, device_map, skip_keys=skipped, force_hooks=True)
    return new


def bypass_hooks(modules: Iterable[nn.Module]) -> None:
    """Until a snapshot is restored, calls neither move nor load anything."""
    for module in filter(private.device_hooks, modules):
        vars(module)["forward"] = getattr(module, private.forward_slot(module))
