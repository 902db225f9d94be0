"""Facts about a model that equal outputs do not vouch for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from stillsame.core.values import Tree


@dataclass(frozen=True)
class Hook:
    kind: str
    key: int
    name: str
    own: bool
    """It comes from the library that defines the model, which installs some as it runs."""


@dataclass(frozen=True)
class LayerFacts:
    layer_type: str
    training: bool
    hooks: list[Hook]
    lazy: bool


@dataclass(frozen=True, eq=False)
class TensorFacts:
    """Of a registered parameter or buffer."""

    module: str
    saved: bool
    dtype: str
    device: str
    trainable: bool
    tied_to: str
    """The first path that holds the same tensor."""
    gradient: float
    handle: object


@dataclass(frozen=True)
class OptimizerFacts:
    trains: set[str]
    settings: Tree
    state: dict[str, Tree]


@dataclass(frozen=True)
class ModelStructure:
    layers: dict[str, LayerFacts]
    tensors: dict[str, TensorFacts]
    process: dict[str, object]
    optimizer: OptimizerFacts | None


Nature = Literal[
    "left",  # an attribute that the move did not reach
    "outside",  # made before the call, and not held by the model
    "made",
    "sent",  # taken off the device by the model's own code
    "input",  # meant to stay on the CPU, as lengths and the batch_sizes of a packed sequence are
    "numpy",  # this and the next are on the device, and needed on the CPU
    "lengths",
]


@dataclass(frozen=True)
class Origin:
    """Where a tensor on the wrong device came from."""

    nature: Nature
    where: str
    layer_type: str | None
    source: str | None
    group: str
    """Equal for origins that one edit would mend, such as one line that many blocks run."""


@dataclass(frozen=True)
class Stray:
    origin: Origin
    operation: str
    met_at: str | None
    """The line that would raise."""
    also_at: tuple[str, ...] = ()


@dataclass(frozen=True)
class Diagnosis:
    strays: list[Stray] = field(default_factory=list)
    confirmed: bool = False
    """With every stray on the right device, a further run got through."""
    failure: str | None = None
    """An error that is not about devices, which ended the search."""
    unseen: str | None = None
    """Why some of the model, or all of it, could not be followed."""
