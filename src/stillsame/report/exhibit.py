"""What a finding can be shown with, beyond its words. None of it is in the JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class LayerGap:
    """One call of a module. Both figures are relative, and None where they were not measured."""

    path: str
    layer_type: str
    gap: float | None
    rounding: float | None
    inside: tuple[LayerGap, ...] = ()


@dataclass(frozen=True, eq=False)
class Sample:
    """The first result that differs."""

    inputs: dict[str, NDArray[Any]]
    a: NDArray[Any]
    b: NDArray[Any]
    in_float64: bool


@dataclass(frozen=True)
class Exhibit:
    model: LayerGap | None
    sample: Sample | None
    in_float64: bool
    weights: dict[str, float] | None = None
    """Of two checkpoints: the relative gap of each tensor."""
    inputs: dict[str, NDArray[Any]] | None = field(default=None, compare=False)
    """The model's, where a search made them: by name, or as arr_0 and so on."""
