"""What the rules know of two sides. Live runs and traces each supply it, and may leave parts unknown."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.fault import Fault
from stillsame.comparison.noise import FLOAT64_NOISE, ROUNDING_SLACK, UNMEASURED_ROUNDINGS
from stillsame.comparison.own_rounding import Flip
from stillsame.comparison.result import Result
from stillsame.core.gap import Gap
from stillsame.core.values import unit_roundoff

SideName = Literal["a", "b"]
SIDES: tuple[SideName, SideName] = ("a", "b")
Gaps = dict[str, Gap]
"""By the path that an output has in `a`."""


@dataclass(frozen=True)
class Output:
    """One output of one side, less its values."""

    text: str
    dtype: str | None = None
    """None unless it is a tensor or a number."""
    inexact: bool = False
    size: int = 1
    non_finite: int = 0
    opaque: bool = False
    mostly_nan: bool = False
    """Of the positions that count. Infinities may be there on purpose, as masked logits are."""


@dataclass(frozen=True)
class Float64Run:
    """What the attempt to run one side in float64 showed."""

    refusal: str | None = None
    narrow_casts: frozenset[str] = frozenset()
    """Dtypes that it passes values through, narrower than its own."""
    partly_native: bool = False
    has_islands: bool = False
    """Some kernels ran natively, and the evidence has a note on them."""


class Evidence(ABC):
    """Facts are attributes. Methods may run a model, so the rules call them only when they must."""

    labels: SideLabels
    outputs: dict[SideName, dict[str, Output]]
    paths: dict[str, str]
    """Each output of `a` with its counterpart in `b`."""
    gaps: Gaps
    """Between the native outputs. Verdicts are about these."""
    dtypes: dict[SideName, str | None]
    """Of most of each side's weights."""
    renames_outputs: bool
    """An exporter or another framework lies between the two."""
    notes: list[str]
    states_precision = False
    """A side is said to work in a precision of its own, so its outputs may have another dtype."""

    def unit(self, side: SideName) -> float:
        """One rounding, in the narrowest dtype that the side's values pass through."""
        made = (output.dtype for output in self.outputs[side].values() if output.inexact)
        own = self.dtypes[side] or next(made, None) or "float32"
        return max(map(unit_roundoff, (own, *self.float64_run(side).narrow_casts)))

    @property
    def is_cast(self) -> bool:
        return None not in self.dtypes.values() and self.dtypes["a"] != self.dtypes["b"]

    # Measurements

    @abstractmethod
    def float64_run(self, side: SideName) -> Float64Run: ...

    @abstractmethod
    def rounding(self, side: SideName) -> Gaps:
        """How far the side's native outputs are from its own in float64."""

    @abstractmethod
    def own_error(self, side: SideName, path: str) -> float:
        """Its relative rounding in that output, or in the worst row or channel if that is harmful."""

    @abstractmethod
    def float64_gaps(self) -> Gaps: ...

    @abstractmethod
    def local_gap(self, path: str) -> float:
        """The largest relative gap in a row, a channel or a small part, less what chance gives the worst."""

    @abstractmethod
    def figures(self, *, exact: bool = True) -> dict[str, Any]:
        """For the report. Without `exact`, only those that need no float64 run."""

    @abstractmethod
    def agrees_in_float64(self) -> bool: ...

    @abstractmethod
    def exceeds_own_rounding(self, *, floats_only: bool = False) -> bool: ...

    def float64_doubt(self) -> str | None:
        """Why a gap in the two float64 runs may be no change, where that is so."""
        return None

    def resolution(self) -> float:
        """The smallest relative change that would have been seen, once the outputs have been judged."""
        measured = [side for side in SIDES if not self.float64_run(side).refusal]
        unit = max(map(self.unit, SIDES))
        if len(measured) == 2 and self.agrees_in_float64():
            return unit if self.is_cast else FLOAT64_NOISE
        roundings = (max((gap.relative for gap in self.rounding(s).values()), default=0) for s in measured)
        return ROUNDING_SLACK * sum(roundings) + unit * (1 if measured else UNMEASURED_ROUNDINGS)

    # Experiments

    def by_outputs_alone(self) -> Result | None:
        """The whole answer, where a side shows only its outputs or is said to work in a narrow precision."""
        return None

    def change_within_rounding(self) -> Result | None:
        """For a gap that passed as rounding: what a twin finds in a 16-bit file."""
        return None

    @abstractmethod
    def self_disagreement(self) -> Result | None:
        """If a side gives two results for one input and one seed."""

    @abstractmethod
    def emulated_rounding(self) -> dict[str, float] | None:
        """By output: how far one float32 rounding after each operator moves it. None if unknown."""

    @abstractmethod
    def casts_explain(self) -> bool:
        """The gap goes once casts to a narrower dtype are taken out."""

    @abstractmethod
    def fused_paths_explain(self) -> bool:
        """The gap goes once fused and compiled paths are turned off."""

    @abstractmethod
    def flip(self, side: SideName) -> Flip | None:
        """Its `left` goes by the paths of `a`."""

    # The place and the cause

    def proven_change(self) -> Result | None:
        """A single cause that is quick to prove, for a gap that no rounding could explain."""
        return None

    @abstractmethod
    def changed_formula(self) -> Result | None:
        """For a gap in float64. None if constants that one side rounded in advance explain it."""

    @abstractmethod
    def explained_change(self) -> Result | None:
        """Something besides the size of the gap shows a change, such as another weight where it starts."""

    @abstractmethod
    def located_change(self) -> Result:
        """For a gap beyond the sides' own rounding."""

    def start_of_gap(self) -> str | None:
        """Words for the first layer whose gap is beyond its own rounding, if one is known."""
        return None

    @abstractmethod
    def blamed(self, fault: Fault) -> Result:
        """Gives a fault of the dtype or the arithmetic its place."""

    def costliest_layers(self) -> list[dict[str, Any]]:
        """For a change made on purpose: the layers that add the most error, with that error."""
        return []

    @property
    def quantised(self) -> bool:
        """One side alone works on quantised values."""
        return False
