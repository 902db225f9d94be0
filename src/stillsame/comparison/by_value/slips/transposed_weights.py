"""A weight was copied without the transposition that the other side's layout needs, or with one too many."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Slip
from stillsame.core.run import Operand

_MOST_WEIGHTS = 3


def slips(region: Region) -> Iterator[Slip]:
    weights = (
        (index, name, operand.shape)
        for index, operator in region.operators()
        for name, operand in operator.arguments.items()
        if isinstance(operand, Operand) and operand.place is None and len(operand.shape) > 1
    )
    for index, name, shape in itertools.islice(weights, _MOST_WEIGHTS):
        for how, change in _slips(shape):
            yield Slip(
                "transposed-weights",
                f"the weight is {how} in {{theirs}}",
                "Transpose it once when converting, with .T or permute: a reshape only relabels the axes.",
                index,
                region.new_arguments(
                    index, partial(lambda name, f, given: {name: f(given[name])}, name, change)
                ),
            )


def _slips(shape: tuple[int, ...]) -> Iterator[tuple[str, Callable[[Values], Values]]]:
    for one, other in itertools.combinations(range(len(shape)), 2):
        if shape[one] == shape[other] > 1:
            how = "transposed" if len(shape) == 2 else f"transposed in axes {one} and {other}"
            yield how, partial(np.swapaxes, axis1=one, axis2=other)
    if len(shape) == 2 and shape[0] != shape[1]:
        yield "reshaped in place of being transposed", lambda weight: weight.T.reshape(weight.shape)
        yield "reshaped in place of being transposed", lambda weight: weight.reshape(weight.shape[::-1]).T
    if len(shape) > 2:
        spatial = tuple(range(2, len(shape)))
        yield "flipped", partial(np.flip, axis=spatial)
        yield "reshaped from a channels-last layout", lambda w: w.transpose(*spatial, 1, 0).reshape(w.shape)
