"""Records the gradients that enter and leave each module call, and feeds or swaps them."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.arrays import dtype_name, replaced
from stillsame.backends.torch.backward.gradients import values_of
from stillsame.backends.torch.run import sources
from stillsame.backends.torch.state.attributes import layer_type
from stillsame.core.run import Call, CallKey
from stillsame.core.runner import Edits
from stillsame.core.values import Array, Tree


class Taps:
    """A call's `inputs` are the gradients of its results, and its `outputs` those of its arguments."""

    def __init__(self, root: Call, edits: Edits) -> None:
        self._edits, self._open = edits, [root]
        self._counts: Counter[str] = Counter()
        self._in_forward = False
        # A reentrant checkpoint runs its layers without a graph, and builds one during the backward pass.
        self._graphless: dict[str, list[Call]] = {}
        self._copies: dict[CallKey, dict[int, torch.Tensor]] = defaultdict(dict)
        self._tapped: dict[str, Call | None] = {}

    def attach(self, modules: dict[str, nn.Module]) -> None:
        for path, module in modules.items():
            if path and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(partial(self._enter, path), prepend=True, with_kwargs=True)
                module.register_forward_hook(partial(self._leave, path))

    def forward(self, call: Callable[[], Any]) -> Any:
        self._in_forward, self._frame = True, sys._getframe()
        try:
            return call()
        finally:
            self._in_forward = False
            del self._frame

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        call: Call | None
        if self._in_forward:
            site = sources.call_site(self._frame)
            key = CallKey(path, self._counts[path])
            self._counts[path] += 1
            call = Call(key, layer_type(module), sources.definition(module) or site, site, {}, {})
            self._open[-1].children.insert(0, call)
            self._open.append(call)
            if not torch.is_grad_enabled():
                self._graphless.setdefault(path, []).append(call)
        else:
            call = self._tapped[path] = waiting.pop() if (waiting := self._graphless.get(path)) else None
        if call is None or call.outputs is None:
            return None
        tap = partial(_tapped, call.outputs, self._edits.swap.get(call.key, {}), self._copies[call.key])
        return tap("argument", args), {name: tap(name, value) for name, value in kwargs.items()}

    def _leave(self, path: str, module: nn.Module, args: Any, output: Any) -> Any:
        call = self._open.pop() if self._in_forward else self._tapped.get(path)
        while self._in_forward and call and call.key.path != path:  # a layer raised, and was caught
            call = self._open.pop()
        if call is None:
            return None
        fed = self._edits.feed.get(call.key, {})
        copies = self._copies.pop(call.key, {}).values()
        if isinstance(output, torch.Tensor) and output.is_floating_point() and not output.requires_grad:
            # An empty sum joins a result that was cut off, so that a swapped gradient has a way in.
            output = output + sum(copy.reshape(-1)[:0].sum() for copy in copies) if copies else output
        if isinstance(output, torch.Tensor) or type(output) is tuple:
            return _tapped(call.inputs, fed, {}, "result", output)
        for name, tensor in nested.tensors({"result": output}).items():
            _listen(call.inputs, fed, name, tensor)
        return None


def _tapped(into: Tree, given: Tree, done: dict[int, torch.Tensor], name: str, value: Any) -> Any:
    """A copy has a gradient of its own, which is just what flows through this call."""
    if type(value) is tuple:
        return tuple(_tapped(into, given, done, f"{name}[{i}]", item) for i, item in enumerate(value))
    if not (isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()):
        return value
    if id(value) not in done:  # attention asks whether `query is key`
        done[id(value)] = value.clone()
        _listen(into, given, name, done[id(value)])
    return done[id(value)]


def _listen(into: Tree, given: Tree, name: str, tensor: torch.Tensor) -> None:
    if not (tensor.requires_grad and tensor.is_floating_point()) or tensor.is_nested:
        return
    with private.without_modes():
        dtype = dtype_name(tensor.dtype)
    into[name] = Array(np.broadcast_to(np.float32(0), tuple(tensor.shape)), dtype)  # until one arrives

    def arrived(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        into[name] = Array(values_of(gradient).copy(), dtype)
        with private.without_modes():
            return replaced(gradient, {"": given[name]}) if name in given else None

    tensor.register_hook(arrived)
