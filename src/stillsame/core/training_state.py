"""What a training run holds between two steps, in parts that a checkpoint can lose one by one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from stillsame.core.values import Tree

Sort = Literal[
    "weights", "optimizer", "scheduler", "scaler", "generator", "data", "stateful", "tensors", "value"
]


@dataclass(frozen=True, eq=False)
class Part:
    sort: Sort
    read: Callable[[], Tree]
    """A copy of its values as they are now."""
    take_from: Callable[[Any], object]
    """Make it like the `handle` of the same part of another run."""
    handle: Any

    @property
    def is_result(self) -> bool:
        """A user would keep it, so it must come out the same even if no loss shows it yet."""
        return self.sort not in ("generator", "data", "value")
