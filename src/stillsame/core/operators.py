"""The operators of one run, for sides whose layers cannot be matched by name."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stillsame.core.values import Array

INPUT = "input"
# Larger results, which are attention scores as a rule, are left out.
LARGEST_VALUE = 2**24


class OperatorKey(NamedTuple):
    path: str
    """The innermost module that was running."""
    name: str
    nth: int
    """Among that module's operators of this name, within one call of it."""


@dataclass(eq=False)
class Operator:
    """One result of one operator. Each of the model's inputs is one too, named `INPUT`."""

    key: OperatorKey
    value: Array | None
    parents: tuple[int, ...] = ()
    """Where its operands are in the run's list. Weights, and what comes of them alone, are not in it."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """By name: a plain value, or an `Operand` for a tensor."""
    occurrence: int = 0
    """Which call of the module it belongs to."""
    view: bool = False
    """It only shows its operand's values in another shape."""


class Operand(NamedTuple):
    place: int | None
    """In the run's list; None for a weight."""
    shape: tuple[int, ...]
