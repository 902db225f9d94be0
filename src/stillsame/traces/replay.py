"""The inputs of a trace as they were passed, so that they can be passed again."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stillsame.core.runner import Inputs
from stillsame.core.values import Array, Tree

DEEPEST = 32


class _NotPlain(Exception):
    pass


def replayable(given: Inputs, seen: Tree) -> Inputs | None:
    """`seen` is what the run recorded. It serves where the inputs themselves stay in another process."""
    try:
        return Inputs(_plain(given.args), _plain(given.kwargs))
    except _NotPlain:
        pass
    if not seen or not all(isinstance(leaf, Array) for leaf in seen.values()):
        return None
    places = [f"[{index}]" for index in range(len(seen))]
    if set(seen) == set(places):
        return Inputs(tuple(seen[place] for place in places))
    if not all(re.fullmatch(r"\w+", name) for name in seen):
        return None
    return Inputs(tuple(seen.values())) if len(seen) == 1 and not given.kwargs else Inputs(kwargs=seen)


def rebuilt(call: Inputs, tensor: Callable[[Array], Any]) -> Inputs:
    def build(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: build(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(build, value))
        return tensor(value) if isinstance(value, Array) else value

    return Inputs(build(call.args), build(call.kwargs))


def _plain(value: Any, depth: int = 0) -> Any:
    if depth > DEEPEST:
        raise _NotPlain
    if value is None or type(value) in (bool, int, str) or (type(value) is float and np.isfinite(value)):
        return value
    if type(value) in (list, tuple):
        return type(value)(_plain(item, depth + 1) for item in value)
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        from stillsame.backends.torch.arrays import view_of

        value = view_of(value)
    elif hasattr(value, "__array__") and (data := np.asarray(value)).dtype.kind in "biufc":
        value = Array(data, data.dtype.name)
    if not isinstance(value, Array):
        raise _NotPlain
    return value
