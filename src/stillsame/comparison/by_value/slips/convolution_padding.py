"""A convolution pads on other sides, or with other values."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from stillsame.comparison.by_value.site import Region, Slip

_FIX = "Pad explicitly, and the same way on both sides: 'same' padding with a stride is uneven."
_MODES = {"reflect": "by reflection", "edge": "by repeating the edge", "wrap": "circularly"}


def slips(region: Region) -> Iterator[Slip]:
    for index, operator in itertools.islice(region.operators("convolution"), 1):
        for step, side in ((1, "before"), (-1, "after")):
            message = f"{{theirs}} pads one more {side} the data than {{ours}}, so it samples a shifted grid"
            yield Slip(
                "padding-convention",
                message,
                _FIX,
                index,
                region.new_arguments(index, partial(_shifted, step)),
            )
        for mode, how in _MODES.items() if any(operator.arguments.get("padding") or ()) else ():
            message = f"{{ours}} pads with zeros, {{theirs}} {how}"
            yield Slip(
                "padding-convention",
                message,
                _FIX,
                index,
                region.new_arguments(index, partial(_padded, mode)),
            )


def _padded(mode: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    x = given["input"]
    widths = np.broadcast_to(given["padding"], x.ndim - 2).tolist()
    return {
        "input": np.pad(x, [(0, 0), (0, 0), *((w, w) for w in widths)], mode),
        "padding": [0] * len(widths),
    }


def _shifted(step: int, given: Mapping[str, Any]) -> dict[str, Any]:
    new = _padded("constant", given)
    axes = range(2, new["input"].ndim)
    wider = np.pad(new["input"], [(0, 0), (0, 0), *((1, 1) for _ in axes)])
    window = [slice(1 - step, wider.shape[axis] - 1 - step) for axis in axes]
    return {**new, "input": wider[(slice(None), slice(None), *window)]}
