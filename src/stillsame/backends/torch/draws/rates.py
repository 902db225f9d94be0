"""Finds the dropout rate that a layer is configured with."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator

from torch import nn

_DROPOUT_CLASS = re.compile(r"drop(out|path|block|connect)|stochasticdepth", re.IGNORECASE)
_OWN_RATE = re.compile(r"_?(p|rate|prob|probability|drop_\w+)")
_RATE = re.compile(r"(\w+_)?(dropout|p_?drop|drop_(p|prob|rate|path))(_(p|prob|rate))?")


def _rates(module: nn.Module, name: re.Pattern[str]) -> Iterator[tuple[str, float]]:
    for setting, value in vars(module).items():
        # A rate of 1 gives zeros without a draw.
        if isinstance(value, float) and 0 < value < 1 and name.fullmatch(setting):
            yield setting, value


def own_rate(module: nn.Module) -> tuple[str, float] | None:
    """For a layer that is a dropout and nothing else."""
    if not any(_DROPOUT_CLASS.search(kind.__name__) for kind in type(module).__mro__):
        return None
    return next(_rates(module, _OWN_RATE), None) or next(_rates(module, _RATE), None)


def rate_of(module: nn.Module) -> tuple[str, float] | None:
    """Also for a layer whose forward reads a rate. Many keep one only to hand it to their parts."""
    if own := own_rate(module):
        return own
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return next((rate for rate in _rates(module, _RATE) if code and rate[0] in code.co_names), None)
