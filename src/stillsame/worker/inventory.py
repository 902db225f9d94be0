"""Facts about a model that need no values: its layers, tensors, hooks, dtype and device."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from ..portable import reachable
from ..portable.framework import Framework, is_float


def size_of(tensor: Any) -> int:
    return int(np.prod(tuple(tensor.shape), dtype=np.int64))


def placement(framework: Framework, modules: dict[str, Any]) -> tuple[str | None, str]:
    """The dtype and the device of most of its weights."""
    held = list(reachable.held_in(framework, modules).values())
    dtypes: Counter[str] = Counter()
    devices: Counter[str] = Counter()
    for item in [item for item in held if item.role == "parameter"] or held:
        devices[framework.device(item.tensor)] += size_of(item.tensor)
        if is_float(framework.dtype(item.tensor)):
            dtypes[framework.dtype(item.tensor)] += size_of(item.tensor)
    return max(dtypes, key=dtypes.__getitem__, default=None), max(
        devices, key=devices.__getitem__, default="cpu"
    )
