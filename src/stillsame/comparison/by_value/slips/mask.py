"""An attention mask is missing, inverted or off by one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Slip
from stillsame.core.run import Operand, Operator

_FIX = "Build the same mask on both sides; APIs disagree on whether True means keep or hide."
_FILL = -1e4
_MOST_MASKS = 2

# From the places that may be seen, query by key, to those that the other side allows.
MISTAKES: dict[str, Callable[[Values], Values]] = {
    "applies no mask here": np.ones_like,
    "reads the mask the other way round": np.logical_not,
    "applies the causal mask but not the padding mask": lambda seen: np.broadcast_to(
        np.tri(*seen.shape[-2:], dtype=np.bool_), seen.shape
    ),
    "applies the padding mask but no causal mask": lambda seen: np.broadcast_to(
        seen.any(axis=-2, keepdims=True), seen.shape
    ),
    "lets each position see one step further": lambda seen: (
        seen | np.roll(seen, 1, axis=-1) & (np.arange(seen.shape[-1]) > 0)
    ),
}


def slips(region: Region) -> Iterator[Slip]:
    masks = (
        (index, name) for index, operator in region.operators() for name in _mask_arguments(region, operator)
    )
    for index, name in itertools.islice(masks, _MOST_MASKS):
        for how, slip in MISTAKES.items():
            edits = region.new_arguments(index, partial(_changed, name, slip))
            yield Slip(*in_words(how), index, edits)
    for index, operator in itertools.islice(region.operators("attention"), 1):
        causal = bool(operator.arguments.get("is_causal"))
        sides = "{ours} but not in {theirs}" if causal else "{theirs} but not in {ours}"
        message = f"attention is causal in {sides}"
        edits = region.new_arguments(index, partial(lambda flag, given: {"is_causal": flag}, not causal))
        yield Slip("mask-convention", message, _FIX, index, edits)


def in_words(how: str) -> tuple[str, str, str]:
    return "mask-convention", f"{{theirs}} {how}", _FIX


def _mask_arguments(region: Region, operator: Operator) -> Iterator[str]:
    for name, operand in operator.arguments.items():
        if (
            isinstance(operand, Operand)
            and len(operand.shape) > 1
            and region.graph.informative[operator.parents[0]]
        ):
            value = None if operand.place is None else region.graph.operators[operand.place].value
            additive = value is not None and value.inexact and (value.data <= _FILL).any()
            if name in ("mask", "condition", "attn_mask") or (name == "other" and additive):
                yield name


def _changed(name: str, slip: Callable[[Values], Values], given: Mapping[str, Any]) -> dict[str, Any]:
    mask = given[name]
    if mask.dtype != bool:
        return {name: np.where(slip(mask > _FILL), 0, min(mask.min(), _FILL))}
    hides = name == "mask"  # as masked_fill takes it
    return {name: slip(mask ^ hides) ^ hides}
