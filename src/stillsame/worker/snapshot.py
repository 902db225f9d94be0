"""Remembers a model as it is, and puts it back: a copy of a model is not the same model."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..portable import generators, reachable
from ..portable.containers import remember_array, remember_dict, remember_items
from ..portable.framework import Framework, KeptTensor
from ..portable.values import LeafCopier, same_leaf


class WorkerSnapshot:
    def __init__(
        self,
        framework: Framework,
        model: object,
        earlier: WorkerSnapshot | None = None,
        *,
        with_generators: bool = True,
    ) -> None:
        modules = reachable.named_modules(framework, model).values()
        objects = reachable.everything(framework, [model, *modules, framework.switches])
        if not with_generators:
            objects = [v for v in objects if not generators.is_generator(framework, v)]
        tensors = [value for value in objects if isinstance(value, framework.tensor_type)]
        known: dict[int, KeptTensor] = earlier._kept if earlier else {}
        self._kept: dict[int, KeptTensor] = {id(t): framework.keep(t, known.get(id(t))) for t in tensors}
        self._steps = [step for value in objects for step in _remember(framework, value)]

    def restore(self) -> bool:
        """Put back whatever changed, and say whether anything had."""
        return sum(step() for step in self._steps) + sum(kept.restore() for kept in self._kept.values()) > 0


def _remember(framework: Framework, value: Any) -> Iterator[Callable[[], bool]]:
    if isinstance(value, dict):
        yield remember_dict(value)
    elif isinstance(value, (list, set, deque)):
        yield remember_items(value)
    elif isinstance(value, np.ndarray) and value.flags.writeable and not value.dtype.hasobject:
        yield remember_array(value)
    elif generators.is_generator(framework, value):
        yield _remember_generator(framework, value)
    elif isinstance(value, framework.module_type):
        yield _remember_module(value)


def _remember_generator(framework: Framework, generator: Any) -> Callable[[], bool]:
    state = generators.state_of(generator)

    def put_back() -> bool:
        now, then = (LeafCopier(framework).tree(s).values() for s in (generators.state_of(generator), state))
        generators.set_state(generator, state)
        return not all(map(same_leaf, now, then))

    return put_back


def _remember_module(module: Any) -> Callable[[], bool]:
    """A lazy layer becomes another class on its first call, and a scripted one keeps its mode in C++."""
    kind, training = type(module), getattr(module, "training", None)

    def put_back() -> bool:
        changed = type(module) is not kind
        if changed:
            module.__class__ = kind
        if isinstance(training, bool) and module.training != training:
            module.training, changed = training, True
        return changed

    return put_back


@contextmanager
def patched(holder: Any, name: str, value: Any) -> Iterator[None]:
    inherited, before = name not in vars(holder), vars(holder).get(name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        if inherited:
            delattr(holder, name)
        else:
            setattr(holder, name, before)
