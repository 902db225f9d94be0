"""Notices a checkpoint that draws new random numbers when it runs its layers again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from stillsame.backends.torch import private

_State = list[torch.Tensor]


class Redraws:
    def __init__(self, *, replay: bool) -> None:
        self.where: str | None = None
        self._replay, self._in_backward = replay, False
        self._states: dict[tuple[str, bool], _State] = {}
        self._again: dict[str, None] = {}

    def attach(self, modules: dict[str, nn.Module]) -> None:
        for path, module in modules.items():
            if path and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(partial(self._at, path, False))
                module.register_forward_hook(partial(self._at, path, True))

    def _at(self, path: str, leaving: bool, *_: object) -> None:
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
