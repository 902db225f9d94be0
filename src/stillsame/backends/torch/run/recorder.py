"""Follows the module calls of one run through forward hooks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from stillsame.backends.torch import nested
from stillsame.backends.torch.arrays import Copier, replaced, view_of
from stillsame.backends.torch.private import without_modes
from stillsame.backends.torch.run import sources
from stillsame.backends.torch.state.attributes import layer_type
from stillsame.core.run import Call, CallKey
from stillsame.core.runner import Plan
from stillsame.core.values import Tree, same_leaf
from stillsame.portable.recorder import BaseRecorder, Key, Stop

_PASSED_BY_VALUE = (torch.Tensor, tuple, int, float, str, type(None))


def inner_modules(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """All but the model itself and those that TorchScript calls unseen."""
    return {path: m for path, m in modules.items() if path and not isinstance(m, torch.jit.ScriptModule)}


def hooks(
    modules: dict[str, nn.Module],
    enter: Callable[..., Any],
    leave: Callable[..., Any],
    *,
    outermost: bool = False,
    even_if_raised: bool = False,
) -> list[RemovableHandle]:
    """Have `enter(path, module, args, kwargs)` and `leave(..., output)` called around each module.

    With `outermost`, what the user's own hooks do counts as the module's doing. The snapshot that surrounds
    every run takes hooks off; without one, remove the handles.
    """
    # Through the base class: a scripted module refuses hooks, yet runs them when Python calls it.
    before, after = nn.Module.register_forward_pre_hook, nn.Module.register_forward_hook
    handles = []
    for path, module in modules.items():
        handles.append(before(module, partial(enter, path), prepend=outermost, with_kwargs=True))
        handles.append(after(module, partial(leave, path), with_kwargs=True, always_call=even_if_raised))
    return handles


class Recorder(BaseRecorder):
    def __init__(self, root: Call, plan: Plan, copier: Copier) -> None:
        super().__init__(root, plan.edits.feed, plan.edits.swap, plan.until)
        self._copier = copier
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.note_replacement: Callable[[torch.Tensor, torch.Tensor], None] | None = None
        self.widened: Callable[[Any], Any] = lambda result: result

    def attach(self, modules: dict[str, nn.Module]) -> None:
        hooks(inner_modules(modules), self._pre_hook, self._hook, outermost=True)

    def watch(self, inputs: dict[Any, Any]) -> None:
        """Note which call first writes into each input. A cache object is there to be written."""
        kinds = (torch.Tensor, np.ndarray, tuple, list, dict)
        plain = {name: value for name, value in inputs.items() if isinstance(value, kinds)}
        self._watch(nested.leaves(plain), lambda value, recorded: same_leaf(view_of(value), recorded))

    def record(self, forward: Callable[[], Any]) -> Any:
        self._frame = sys._getframe()
        try:
            output = self.widened(forward())
            with without_modes():
                self.finish(output)
            return output
        except Stop:
            return None
        finally:
            del self._frame
            with without_modes():
                for tensor, data in reversed(self._overwritten):
                    tensor.data = data

    def _pre_hook(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        with without_modes():
            return self.enter(path, module, args, kwargs)

    def _hook(self, path: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        with without_modes():
            return self.leave(path, args, kwargs, self.widened(output))

    def _new_call(self, key: Key, module: nn.Module, inputs: Tree) -> Call:
        return new_call(key, module, inputs, self._frame)

    def _copied(self, value: Any) -> Tree:
        return self._copier.tree(value)

    def _replaced(self, value: Any, replacements: Tree) -> Any:
        result = replaced(value, replacements)
        if self.note_replacement is not None:
            old = nested.tensors(value)
            for path, tensor in nested.tensors(result).items():
                if tensor is not old[path]:
                    self.note_replacement(tensor, old[path])
        return result

    def _by_reference(self, arguments: dict[Any, Any]) -> dict[Any, Any]:
        return {name: value for name, value in arguments.items() if not isinstance(value, _PASSED_BY_VALUE)}

    def _overwrite(self, holder: object, values: Tree) -> None:
        new = nested.tensors(self._replaced(holder, values))
        for path, tensor in nested.tensors(holder).items():
            if new[path] is not tensor:
                self._overwritten.append((tensor, tensor.data))
                tensor.data = new[path]


def new_call(key: Key, module: nn.Module, inputs: Tree, outermost: FrameType) -> Call:
    """From inside a hook of the module."""
    site = sources.call_site(outermost)
    return Call(CallKey(*key), layer_type(module), sources.definition(module) or site, site, inputs)
