"""Records each module call of one run, and feeds or swaps values where the plan asks."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from stillsame.backends.torch import nested
from stillsame.backends.torch.arrays import Copier, replaced, view_of
from stillsame.backends.torch.private import without_modes
from stillsame.backends.torch.run import sources
from stillsame.backends.torch.state.attributes import layer_type
from stillsame.core.run import ROOT, Call, CallKey
from stillsame.core.runner import Plan
from stillsame.core.values import Tree, join, same_leaf

_WRITTEN = "arguments"
_PASSED_BY_VALUE = (torch.Tensor, tuple, int, float, str, type(None))


class _Stop(BaseException):
    """Ends a run early. Not an Exception, so that the model's own handlers let it through."""


class Recorder:
    """Its hooks stay on the modules; the snapshot that surrounds every run takes them off."""

    def __init__(self, root: Call, plan: Plan, copier: Copier) -> None:
        self._plan = plan
        self._copier = copier
        self._open = [root]
        self._counts = Counter({ROOT.path: 1})
        self._rebound: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._watched: dict[str, Any] = {}
        self.written_inputs: dict[str, CallKey] = {}
        self.note_stand_in: Callable[[torch.Tensor, torch.Tensor], None] | None = None

    def attach(self, modules: dict[str, nn.Module]) -> None:
        for path, module in modules.items():
            if path and not isinstance(module, torch.jit.ScriptModule):
                # Outermost, so that what the user's own hooks do counts as the module's doing.
                module.register_forward_pre_hook(partial(self._enter, path), prepend=True, with_kwargs=True)
                module.register_forward_hook(partial(self._leave, path), with_kwargs=True)

    @property
    def running(self) -> Call:
        return self._open[-1]

    def watch(self, inputs: dict[Any, Any]) -> None:
        """Note which call first writes into each input. A cache object is there to be written."""
        plain = {
            name: v
            for name, v in inputs.items()
            if isinstance(v, torch.Tensor | np.ndarray | tuple | list | dict)
        }
        self._watched = {path: leaf for path, leaf in nested.leaves(plain) if path in self._open[0].inputs}

    def _note_writes(self, call: Call) -> None:
        for path, value in list(self._watched.items()):
            if not same_leaf(view_of(value), self._open[0].inputs[path]):
                self.written_inputs[path] = call.key
                del self._watched[path]

    def record(self, forward: Callable[[], Any]) -> Any:
        root, self._frame = self._open[0], sys._getframe()
        try:
            output = forward()
            with without_modes():
                root.outputs = self._copier.tree(output)
                self._note_writes(root)
            return output
        except _Stop:
            return None
        finally:
            del self._frame
            with without_modes():
                for tensor, data in reversed(self._rebound):
                    tensor.data = data

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        key = CallKey(path, self._counts[path])
        self._counts[path] += 1
        fed = self._plan.edits.feed.get(key)
        given = _arguments(args, kwargs)
        with without_modes():
            self._note_writes(self._open[-1])
            if fed:
                self._rebind(_shared(given), fed)
                given = {**self._replaced(given, fed), **_shared(given)}
            inputs = self._copier.tree(given)
        site = sources.call_site(self._frame)
        call = Call(key, layer_type(module), sources.definition(module) or site, site, inputs)
        self._open[-1].children.append(call)
        self._open.append(call)
        if not fed:
            return None
        return tuple(given[i] for i in range(len(args))), {name: given[name] for name in kwargs}

    def _leave(self, path: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        call = self._open.pop()
        while call.key.path != path:  # a layer raised and its parent caught that
            call = self._open.pop()
        shared = _shared(_arguments(args, kwargs))
        with without_modes():
            self._note_writes(call)
            # What a layer puts into an argument, as attention does into its cache, is a result too.
            after = self._copier.tree(shared).items()
            written = {join(_WRITTEN, p): leaf for p, leaf in after if leaf != call.inputs.get(p)}
            call.outputs = {**self._copier.tree(output), **written}
            if call.key == self._plan.until:
                raise _Stop
            swapped = self._plan.edits.swap.get(call.key)
            if not swapped:
                return None
            self._rebind({_WRITTEN: shared}, swapped)
            return self._replaced(output, swapped)

    def _replaced(self, value: Any, replacements: Tree) -> Any:
        result = replaced(value, replacements)
        if self.note_stand_in is not None:
            old = nested.tensors(value)
            for path, tensor in nested.tensors(result).items():
                if tensor is not old[path]:
                    self.note_stand_in(tensor, old[path])
        return result

    def _rebind(self, holder: object, values: Tree) -> None:
        """Change tensors inside a container that the caller goes on using."""
        new = nested.tensors(self._replaced(holder, values))
        for path, tensor in nested.tensors(holder).items():
            if new[path] is not tensor:
                self._rebound.append((tensor, tensor.data))
                tensor.data = new[path]


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    return {**dict(enumerate(args)), **kwargs}


def _shared(arguments: dict[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in arguments.items() if not isinstance(value, _PASSED_BY_VALUE)}
