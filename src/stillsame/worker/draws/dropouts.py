"""Finds a layer's dropout rate, and tries the layer out where no generator that can be read has moved."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ...portable.framework import Framework
from ...portable.generators import seed_all
from ...portable.rates import rate_as_dropout, rates_in
from ...portable.values import Copier, Tree, same_tree
from ..snapshot import Snapshot

_RATE = re.compile(r"(\w*_)?(dropout|p_?drop|drop_(p|prob|rate|path))(_(p|prob|rate))?")
# With this many drops due, tries that all agree by chance come once in 10^8.
_DROPS_DUE = 20
_FEWEST_TRIES, _MOST_TRIES = 3, 64


def own_rate(framework: Framework, module: Any) -> tuple[str, float] | None:
    """For a layer that is a dropout and nothing else."""
    return rate_as_dropout(module, framework.attributes(module), _RATE)


def rate_of(framework: Framework, module: Any) -> tuple[str, float] | None:
    """Also for a layer whose forward reads a rate. Many keep one only to hand it to their parts."""
    names = getattr(getattr(inspect.unwrap(framework.forward(module)), "__code__", None), "co_names", ())
    recurrent = framework.stacked_layers(module) is not None
    read = (rate for rate in rates_in(framework.attributes(module), _RATE) if recurrent or rate[0] in names)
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
