"""A weight of one name holds the same numbers in another arrangement."""

from __future__ import annotations

import itertools

import numpy as np

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.fault import Fault
from stillsame.core.values import Array


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    pair = fault.attributes[0] if fault.nature == "state" else None
    if not (pair and pair.a and pair.b and pair.a.holds_tensors):
        return None
    x, y = pair.a.read(None).get(""), pair.b.read(None).get("")
    if not (isinstance(x, Array) and isinstance(y, Array) and x.inexact and x.data.size == y.data.size > 2):
        return None
    if not np.array_equal(np.sort(x.data, axis=None), np.sort(y.data, axis=None)):
        return None
    if any(
        np.array_equal(x.data.transpose(order), y.data)
        for order in itertools.permutations(range(x.data.ndim))
    ):
        fix = "Transpose it exactly once when converting."
        return Cause("transposed-weights", f"{pair.a.name} is transposed in {labels.b}", fix)
    message = f"{pair.a.name} holds the same numbers in another order in {labels.b}"
    return Cause(
        "permuted-weights", message, "Keep its order when converting, or reorder the next layer too."
    )
