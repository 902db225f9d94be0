"""Finds a layer's dropout rate, and tries the layer out where no generator that can be read has moved."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..framework import Framework
from ..generators import seed_all
from ..snapshot import Snapshot
from ..values import Copier, Tree, same_tree

_DROPOUT_CLASS = re.compile(r"drop(out|path|block|connect)|stochasticdepth", re.IGNORECASE)
_OWN_RATE = re.compile(r"_?(p|rate|prob|probability|drop_\w+)")
_RATE = re.compile(r"(\w*_)?(dropout|p_?drop|drop_(p|prob|rate|path))(_(p|prob|rate))?")
# With this many drops due, tries that all agree by chance come once in 10^8.
_DROPS_DUE = 20
_FEWEST_TRIES, _MOST_TRIES = 3, 64


def _rates(framework: Framework, module: Any, name: Any) -> Iterator[tuple[str, float]]:
    for setting, value in framework.attributes(module).items():
        # A rate of 1 gives zeros without a draw.
        if isinstance(value, float) and 0 < value < 1 and name.fullmatch(setting):
            yield setting, value


def own_rate(framework: Framework, module: Any) -> tuple[str, float] | None:
    """For a layer that is a dropout and nothing else."""
    if not any(_DROPOUT_CLASS.search(kind.__name__) for kind in type(module).__mro__):
        return None
    return next(_rates(framework, module, _OWN_RATE), None) or next(_rates(framework, module, _RATE), None)


def rate_of(framework: Framework, module: Any) -> tuple[str, float] | None:
    """Also for a layer whose forward reads a rate. Many keep one only to hand it to their parts."""
    names = getattr(getattr(inspect.unwrap(framework.forward(module)), "__code__", None), "co_names", ())
    recurrent = framework.stacked_layers(module) is not None
    read = (rate for rate in _rates(framework, module, _RATE) if recurrent or rate[0] in names)
    return own_rate(framework, module) or next(read, None)


def tried_out(framework: Framework, module: Any, rate: float, call: Callable[[], Any]) -> str:
    """Where one call's numbers come from: "global", "own", "nowhere", or "unknown" if too few could tell."""
    before = Snapshot(framework, module)

    def under(seed: int) -> Tree:
        seed_all([framework], seed)
        result = Copier(framework).tree(call())
        before.restore()
        return result

    first = under(0)
    values = max((np.count_nonzero(data) for kind, data, _ in first.values() if kind == "array"), default=0)
    tries = max(_FEWEST_TRIES, math.ceil(_DROPS_DUE / (min(rate, 1 - rate) * values))) if values else math.inf
    seeds = range(1, int(min(tries, _MOST_TRIES)))
    if not all(same_tree(first, under(0)) for _ in seeds):
        return "own"
    if not all(same_tree(first, under(seed)) for seed in seeds):
        return "global"
    return "nowhere" if tries <= _MOST_TRIES else "unknown"
