"""What two models stand for, which decides how a fault between them is put into words."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Relation = Literal[
    "two-models",
    "same-run",  # one state and one seed, run twice
    "other-seed",
    "later-call",
    "reload",  # b is a new instance with a's checkpoint
    "copy",  # b is a pickled or deep copy of a
    "changed-original",  # both are one deep copy; in b its original has other weights
    "moved",  # b is a after a move there and back
    "other-batch",  # b is a, given other batch mates or padding
    "after-block",  # b is a after the user's own code
]


@dataclass(frozen=True)
class SideLabels:
    check: str
    relation: Relation
    a: str
    b: str
    when: str | None = None
    """Completes "differs ...", as in "after save and load"."""
    backward: bool = False
    """What is compared are gradients."""

    def name(self, side: str) -> str:
        return self.a if side == "a" else self.b


A_AND_B = SideLabels("outputs", "two-models", "a", "b")


@dataclass(frozen=True)
class Cause:
    kind: str
    message: str
    fix: str
    evidence: dict[str, Any] = field(default_factory=dict)
    proof: str | None = None
    """What was undone, where that is not the usual transplant or swap."""
