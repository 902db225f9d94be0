"""Facts about a model that equal outputs do not vouch for."""

from __future__ import annotations

from dataclasses import dataclass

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
