"""Tells dropout rates among a layer's attributes by their names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

_DROPOUT_CLASS = re.compile(r"drop(out|path|block|connect)|stochasticdepth", re.IGNORECASE)
_OWN_RATE = re.compile(r"_?(p|rate|prob|probability|drop_\w+)")


def rates_in(attributes: dict[str, Any], name: re.Pattern[str]) -> Iterator[tuple[str, float]]:
    for setting, value in attributes.items():
        # A rate of 1 gives zeros without a draw.
        if isinstance(value, float) and 0 < value < 1 and name.fullmatch(setting):
            yield setting, value


def rate_as_dropout(
    module: object, attributes: dict[str, Any], name: re.Pattern[str]
) -> tuple[str, float] | None:
    """None unless the layer is a dropout and nothing else. Such a one may call its rate just `p`."""
    if not any(_DROPOUT_CLASS.search(kind.__name__) for kind in type(module).__mro__):
        return None
    return next(rates_in(attributes, _OWN_RATE), None) or next(rates_in(attributes, name), None)
