"""Counts what each module holds, without running it or reading a value."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.arrays import dtype_name, is_inexact
from stillsame.backends.torch.state.attributes import layer_type
from stillsame.backends.torch.summary.watch import Seen, held_by
from stillsame.core.values import join
from stillsame.report.summary import Layer


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors, whether they are one object or two over the same memory."""
    if nn.parameter.is_lazy(tensor) or tensor.is_nested or not tensor.numel():
        return id(tensor)
    key = private.storage_key(tensor)
    return id(tensor) if key is None else (key, tensor.storage_offset(), tensor.numel(), tensor.dtype)


def parents(paths: Iterable[str]) -> dict[str, str | None]:
    known = dict.fromkeys(paths)

    def parent(path: str) -> str | None:
        cuts = [0, *(match.start() for match in re.finditer(r"[.\[]", path))] if path else []
        return next((path[:cut] for cut in reversed(cuts) if path[:cut] in known), None)

    return {path: parent(path) for path in known}


def unregistered(modules: dict[str, nn.Module]) -> list[str]:
    """The outermost modules that only a plain list or dict holds."""
    return [
        path
        for path, parent in parents(modules).items()
        if parent is not None
        and not any(private.unwrapped(child) is modules[path] for child in _children(modules[parent]))
    ]


def _children(module: nn.Module) -> Iterable[nn.Module]:
    return private.submodules(module).values()


@dataclass(frozen=True)
class Held:
    """A parameter or a buffer."""

    path: str
    is_parameter: bool
    trainable: bool
    elements: int | None
    """None while it is lazy."""
    dtype: torch.dtype
    device: torch.device

    @property
    def bytes(self) -> int:
        return (self.elements or 0) * self.dtype.itemsize


@dataclass(frozen=True)
class Sizes:
    parameters: int
    trainable: int
    parameter_bytes: int
    buffer_bytes: int

    @classmethod
    def of(cls, held: list[Held]) -> Sizes:
        parameters = [item for item in held if item.is_parameter]
        return cls(
            sum(item.elements or 0 for item in parameters),
            sum(item.elements or 0 for item in parameters if item.trainable),
            sum(item.bytes for item in parameters),
            sum(item.bytes for item in held if not item.is_parameter),
        )


class Inventory:
    def __init__(self, modules: dict[str, nn.Module], built: Mapping[str, int]) -> None:
        """`built` has the number of elements that a run gave to each lazy tensor."""
        self._modules, self._parents = modules, parents(modules)
        self._unregistered = set(unregistered(modules))
        self._own: dict[int, dict[str, Held]] = {}
        first: dict[Hashable, Held] = {}
        for path, module in modules.items():
            parameters = private.registered(module)[0]
            own = self._own[id(module)] = {}
            for name, tensor in held_by(module).items():
                place, is_parameter = join(path, name), name in parameters
                elements = built.get(place) if nn.parameter.is_lazy(tensor) else tensor.numel()
                held = Held(place, is_parameter, tensor.requires_grad, elements, tensor.dtype, tensor.device)
                own[place] = first.setdefault((is_parameter, identity(tensor)), held)

    def in_tree_order(self) -> Iterator[str]:
        children: dict[str | None, list[str]] = {}
        for path, parent in self._parents.items():
            children.setdefault(parent, []).append(path)
        pending = children.get(None, [])[::-1]
        while pending:
            path = pending.pop()
            yield path
            pending += reversed(children.get(path, []))

    def whole(self) -> list[Held]:
        return self._within(path for path, parent in self._parents.items() if parent is None)

    def _within(self, paths: Iterable[str]) -> list[Held]:
        inner = (module for path in paths for module in self._modules[path].modules())
        return list(dict.fromkeys(held for m in inner for held in self._own.get(id(m), {}).values()))

    def layer(self, path: str, seen: Seen) -> Layer:
        module, within = self._modules[path], self._within([path])
        own, sizes = self._own[id(module)], Sizes.of(within)
        weights = [held for held in within if held.is_parameter] or within
        floats = [held for held in weights if is_inexact(held.dtype)]
        return Layer(
            name=path,
            parent=self._parents[path],
            type=layer_type(module),
            registered=path not in self._unregistered,
            mode="train" if getattr(module, "training", False) else "eval",
            dtype=_only(dtype_name(held.dtype) for held in floats or weights),
            device=_only(str(held.device) for held in within),
            parameters=sizes.parameters,
            own_parameters=Sizes.of([held for place, held in own.items() if held.path == place]).parameters,
            trainable=sizes.trainable,
            frozen=sizes.parameters - sizes.trainable,
            tied_to=[held.path for place, held in own.items() if held.is_parameter and held.path != place],
            lazy=any(held.elements is None for held in own.values()),
            bytes=sizes.parameter_bytes + sizes.buffer_bytes,
            calls=None if seen.shapes == "not-run" or path in seen.hidden else seen.calls[path],
            outputs=seen.outputs.get(path, []),
        )


def _only(values: Iterable[str]) -> str | None:
    distinct = set(values)
    return "mixed" if len(distinct) > 1 else next(iter(distinct), None)
