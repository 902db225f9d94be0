"""The hooks of a backward pass: they record, feed and swap gradients, and notice repeated random draws."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.arrays import dtype_name, replaced
from stillsame.backends.torch.backward.gradients import values_of
from stillsame.backends.torch.run.recorder import hooks, inner_modules, new_call
from stillsame.core.run import Call, CallKey
from stillsame.core.runner import Edits
from stillsame.core.values import Array, Tree
from stillsame.portable.recorder import CallStack

_State = list[torch.Tensor]


class GradientRecorder:
    """A call's `inputs` are the gradients of its results, and its `outputs` those of its arguments."""

    def __init__(self, root: Call, edits: Edits) -> None:
        self._edits, self._stack = edits, CallStack(root)
        self._in_forward = False
        # A reentrant checkpoint runs its layers without a graph, and builds one during the backward pass.
        self._graphless: dict[str, list[Call]] = {}
        self._copies: dict[CallKey, dict[int, torch.Tensor]] = defaultdict(dict)
        self._recomputed: dict[str, Call | None] = {}

    def attach(self, modules: dict[str, nn.Module]) -> None:
        hooks(inner_modules(modules), self._enter, self._leave, outermost=True)

    def forward(self, call: Callable[[], Any]) -> Any:
        self._in_forward, self._frame = True, sys._getframe()
        try:
            return call()
        finally:
            self._in_forward = False
            del self._frame
            for made in list(self._stack.root.walk()):  # gradients come in the opposite order
                made.children.reverse()

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        call: Call | None
        if self._in_forward:
            call = new_call(self._stack.next_key(path), module, {}, self._frame)
            call.outputs = {}
            self._stack.push(call)
            if not torch.is_grad_enabled():
                self._graphless.setdefault(path, []).append(call)
        else:
            call = self._recomputed[path] = waiting.pop() if (waiting := self._graphless.get(path)) else None
        if call is None or call.outputs is None:
            return None
        hooked = partial(
            _hooked_copy, call.outputs, self._edits.swap.get(call.key, {}), self._copies[call.key]
        )
        return hooked("argument", args), {name: hooked(name, value) for name, value in kwargs.items()}

    def _leave(self, path: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        call = self._stack.pop(path) if self._in_forward else self._recomputed.get(path)
        if call is None:
            return None
        fed = self._edits.feed.get(call.key, {})
        copies = self._copies.pop(call.key, {}).values()
        if isinstance(output, torch.Tensor) and output.is_floating_point() and not output.requires_grad:
            # An empty sum joins a result that was cut off, so that a swapped gradient has a way in.
            output = output + sum(copy.reshape(-1)[:0].sum() for copy in copies) if copies else output
        if isinstance(output, torch.Tensor) or type(output) is tuple:
            return _hooked_copy(call.inputs, fed, {}, "result", output)
        for name, tensor in nested.tensors({"result": output}).items():
            _listen(call.inputs, fed, name, tensor)
        return None


def _hooked_copy(into: Tree, given: Tree, done: dict[int, torch.Tensor], name: str, value: Any) -> Any:
    """A copy has a gradient of its own, which is just what flows through this call."""
    if type(value) is tuple:
        return tuple(_hooked_copy(into, given, done, f"{name}[{i}]", item) for i, item in enumerate(value))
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


class RedrawWatcher:
    """Notices a checkpoint that draws new random numbers when it runs its layers again."""

    def __init__(self, *, replay: bool) -> None:
        self.where: str | None = None
        self._replay, self._in_backward = replay, False
        self._states: dict[tuple[str, bool], _State] = {}
        self._again: dict[str, None] = {}

    def attach(self, modules: dict[str, nn.Module]) -> None:
        hooks(inner_modules(modules), partial(self._at, False), partial(self._at, True))

    def _at(self, leaving: bool, path: str, *_: object) -> None:
        if not self._in_backward:
            self._states[path, leaving] = _state()
            return
        self._again[path] = None
        if self._replay and (path, leaving) in self._states:
            with private.without_modes():
                for generator, state in zip(_generators(), self._states[path, leaving], strict=True):
                    generator.set_state(state)

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        before, self._in_backward = _state(), True
        yield
        # A sound checkpoint draws too, but from a saved state that it then throws away.
        if self._again and not _same(before, _state()):
            left = (path for path, leaving in self._states if leaving and path in self._again)
            drew = (p for p in left if not _same(self._states[p, False], self._states[p, True]))
            self.where = next(drew, next(iter(self._again)).rpartition(".")[0])


def _generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def _state() -> _State:
    with private.without_modes():
        return [generator.get_state() for generator in _generators()]


def _same(a: _State, b: _State) -> bool:
    with private.without_modes():
        return all(map(torch.equal, a, b))
