"""Times one call, as a whole or by module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from time import perf_counter

import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.run.recorder import hooks, inner_modules


def time_call(call: Callable[[], object], modules: dict[str, nn.Module], *, layers: bool) -> dict[str, float]:
    """Its hooks stay on the modules; the snapshot around it takes them off."""
    spent: dict[str, float] = defaultdict(float)
    running, since = [""], 0.0

    def lap() -> None:
        nonlocal since
        now = _now()
        spent[running[-1]] += now - since
        since = now

    def enter(path: str, *_: object) -> None:
        lap()
        running.append(path)

    def leave(*_: object) -> None:
        lap()
        running.pop()

    # A hook would make compiled code compile again, into something that the user never runs.
    if layers and not any(map(private.is_compiled, modules.values())):
        hooks(inner_modules(modules), enter, leave, outermost=True, even_if_raised=True)
    with torch.no_grad():
        since = _now()
        call()
        lap()
    return dict(spent)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
    return perf_counter()
