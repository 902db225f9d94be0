"""What the judge found, before anyone has put it into words."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from stillsame.comparison.clues.words import Clues
from stillsame.core.run import CallPair, Failure, Operator
from stillsame.core.state import AttributePair
from stillsame.report.exhibit import Exhibit, Sample

Nature = Literal[
    "state",  # attributes differ
    "code",  # equal inputs and attributes, other results
    "port",  # found by values; it brings its own explanation
    "quantised",
    "tie",  # rounding flipped a choice
    "arithmetic",  # gone in float64, yet more than the model's own precision explains
    "raises",
    "structure",
    "dtype",
    "tolerance",
    "remainder",  # more than could be followed up
]


@dataclass
class Fault:
    nature: Nature
    where: str | None
    call: CallPair | None = None
    """The call in which the difference is made."""
    reached: CallPair | None = None
    """If it is made between that call's children: the first child to get other inputs."""
    attributes: list[AttributePair] = field(default_factory=list)
    also_at: list[str] = field(default_factory=list)
    side: Literal["a", "b"] = "b"
    """Which model raised, has the worse arithmetic, or was changed to match the other."""
    failure: Failure | None = None
    confirmed: bool = False
    """Set only from an experiment that closed the gap."""
    input_equal: bool = False
    """The call's inputs were measured, and agree."""
    tried: bool = True
    explanation: tuple[str, str, str] | None = None
    """Kind, message and fix, with `{ours}` for the side that `side` names and `{theirs}` for the other."""
    cache: bool = False
    """The attribute at fault is one that the model fills in as it runs."""
    evidence: dict[str, Any] = field(default_factory=dict)
    sample: Sample | None = None
    """Where `call` does not hold both sides' results."""
    exhibit: Exhibit | None = None
    operators: tuple[list[Operator], list[Operator]] | None = None
    """If it was found by values: what `a` and `b` run there."""
    clues: Clues | None = None
    origins: list[AttributePair] = field(default_factory=list)
    """Differing settings that the layer was built from."""
