"""Running a model as another side would: with that side's weights and rounding, or with a known slip."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray

from stillsame.core.capabilities import Capability
from stillsame.core.precision import Format
from stillsame.core.run import Run
from stillsame.core.runner import Inputs

Family = Literal[
    "activation",  # the value is its name
    "epsilon",
    "attention-scale",  # a factor on the scores
    "attention-cap",  # a soft cap that the model lacks, as 1 / cap**2
    "soft-cap",  # one that it has, and that is left out
    "rope-base",  # the logarithm of the base
    "rope-layout",  # whether the two halves of a head become neighbours, or the reverse
    "position-offset",
    "mask",  # a function from the places that may be seen to other such places
    "bias",  # it is left out
]


@dataclass(frozen=True)
class Site:
    """An operator at which a slip of this family can be made."""

    family: Family
    path: str
    """The innermost module that was running."""
    value: Any = None
    """What the model has there."""
    detail: Any = field(default=None, compare=False)
    """The places that the first mask shows, the size of a head, or what finds a rotation again."""


@dataclass(frozen=True)
class Change:
    sites: tuple[Site, ...]
    """All of one family."""
    value: Any = None


@dataclass(frozen=True)
class Rounding:
    weights: Format | None = None
    """A 16-bit type covers all constants and inputs, and any other format the matrices of products."""
    tables: bool = False
    """Buffers are rounded even before tables are computed from them, as `model.half()` does."""
    operands: Format | None = None
    results: str | None = None
    trial: int = 0
    """Any other than 0 shifts the grid of the activations, which gives other errors of the same size."""
    weights_trial: int = 0


@dataclass(frozen=True)
class Emulation:
    """With nothing set, it is the model in float32."""

    weights: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """In place of its own, by their names in the state dict."""
    rounding: Rounding | None = None
    change: Change | None = None


@dataclass(frozen=True)
class Emulated:
    run: Run
    sites: tuple[Site, ...]
    """In execution order."""


class Emulates(Capability):
    missing = "cannot be run with another side's rounding"

    @abstractmethod
    def emulated(self, inputs: Inputs, emulation: Emulation) -> Emulated: ...
