"""Finds the dropout rate that a layer is configured with."""

from __future__ import annotations

import inspect
import re

from torch import nn

from stillsame.portable.rates import rate_as_dropout, rates_in

_RATE = re.compile(r"(\w+_)?(dropout|p_?drop|drop_(p|prob|rate|path))(_(p|prob|rate))?")


def own_rate(module: nn.Module) -> tuple[str, float] | None:
    """For a layer that is a dropout and nothing else."""
    return rate_as_dropout(module, vars(module), _RATE)


def rate_of(module: nn.Module) -> tuple[str, float] | None:
    """Also for a layer whose forward reads a rate. Many keep one only to hand it to their parts."""
    if own := own_rate(module):
        return own
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return next((rate for rate in rates_in(vars(module), _RATE) if code and rate[0] in code.co_names), None)
