"""One call of a model, keeping only the shapes that its modules return."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.arrays import dtype_name
from stillsame.backends.torch.run import sources
from stillsame.core.run import Failure
from stillsame.core.runner import Inputs
from stillsame.core.values import join
from stillsame.report.summary import Shapes, TensorForm


@dataclass
class Seen:
    shapes: Shapes
    calls: Counter[str] = field(default_factory=Counter)
    outputs: dict[str, list[TensorForm]] = field(default_factory=dict)
    output_bytes: int = 0
    built: dict[str, int] = field(default_factory=dict)
    """The number of elements that each lazy tensor was given."""
    hidden: set[str] = field(default_factory=set)
    failure: Failure | None = None
    notes: list[str] = field(default_factory=list)


def held_by(module: nn.Module) -> dict[str, torch.Tensor]:
    """A module's own parameters and buffers."""
    parameters, buffers, _ = private.registered(module)
    return {name: tensor for name, tensor in {**parameters, **buffers}.items() if tensor is not None}


def held_in(modules: dict[str, nn.Module]) -> dict[str, torch.Tensor]:
    return {join(path, name): t for path, module in modules.items() for name, t in held_by(module).items()}


def forms(tensors: Mapping[str, torch.Tensor]) -> list[TensorForm]:
    return [TensorForm(name, _shape(tensor), dtype_name(tensor.dtype)) for name, tensor in tensors.items()]


def _shape(tensor: torch.Tensor) -> list[int | None]:
    if nn.parameter.is_lazy(tensor):
        return []
    if not tensor.is_nested:
        return list(tensor.shape)
    rows = [row.shape for row in tensor.unbind()]
    return [len(rows), *(axis[0] if len(set(axis)) == 1 else None for axis in zip(*rows, strict=True))]


class _Hooks:
    def __init__(self, seen: Seen) -> None:
        self._seen = seen
        self._latest: str | None = None

    def entering(self, path: str, *_: Any) -> None:
        self._seen.calls[path] += 1
        self._latest = path

    def leaving(self, path: str, _module: nn.Module, _args: Any, result: Any) -> None:
        tensors = {name: t for name, t in nested.tensors(result).items() if not nn.parameter.is_lazy(t)}
        known = self._seen.outputs.setdefault(path, [])
        known += [form for form in forms(tensors) if form not in known]
        if self._latest == path:  # it called no other module
            self._seen.output_bytes += sum(t.numel() * t.dtype.itemsize for t in tensors.values())


def watch(
    model: Callable[..., Any],
    modules: dict[str, nn.Module],
    inputs: Inputs,
    shapes: Shapes,
    within: AbstractContextManager[Any],
) -> Seen:
    """The caller undoes whatever the call does to the model."""
    seen = Seen(shapes)
    hooks = _Hooks(seen)
    lazy = [path for path, tensor in held_in(modules).items() if nn.parameter.is_lazy(tensor)]
    with ExitStack() as stack:
        for path, module in modules.items():
            # Through the base class: a scripted module refuses hooks, yet runs them when Python calls it.
            before, after = (functools.partial(hook, path) for hook in (hooks.entering, hooks.leaving))
            stack.enter_context(nn.Module.register_forward_pre_hook(module, before))
            stack.enter_context(nn.Module.register_forward_hook(module, after))
        stack.enter_context(private.without_compilation())
        # The fused path of torch's transformer layers reads values, and passes their inner layers by.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with within:
                model(*inputs.args, **inputs.kwargs)
        except Exception as error:  # it becomes a note, or the reason for a real run
            seen.failure = sources.described(error, modules)
    now = held_in(modules)
    seen.built = {p: now[p].numel() for p in lazy if p in now and not nn.parameter.is_lazy(now[p])}
    scripts = [module for module in modules.values() if isinstance(module, torch.jit.ScriptModule)]
    inside = {id(child) for script in scripts for child in private.submodules(script).values()}
    seen.hidden = {path for path, module in modules.items() if id(module) in inside and not seen.calls[path]}
    return seen
