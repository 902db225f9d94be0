"""What two models stand for, which decides how a fault between them is put into words."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from stillsame.comparison.clues.words import Clues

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
    is_vague: bool = False
    """Its fix names nothing to change."""

    def with_clues(self, clues: Clues | None, names: tuple[str, str], lead: str | None = None) -> Cause:
        """`lead` stands before them, in place of a message that they make needless."""
        if clues is None:
            return self
        words, fix, evidence = clues.told(names)
        message = f"{lead or self.message + ':'} {words}" if words else self.message
        if not fix and clues.lines and self.is_vague:
            fix = f"Make the two sides do the same at {clues.places}."
        return replace(self, message=message, fix=fix or self.fix, evidence={**self.evidence, **evidence})
