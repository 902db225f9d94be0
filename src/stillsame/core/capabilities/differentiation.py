"""The backward pass: a step that only some back ends have."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from stillsame.core.capabilities import Capability
from stillsame.core.pieces import Spot
from stillsame.core.runner import Inputs, Runner

PARAMETERS, INPUTS = "the parameters' gradients", "the inputs' gradients"
WEIGHTS = "weights"
"""In an inner call's outputs: the gradients of the parameters that only this call uses."""


@dataclass(frozen=True)
class Wanted:
    """The gradients that a backward pass returns.

    They are laid end to end, since one that is zero in theory, such as that of a bias before a norm,
    holds nothing but rounding and has no size of its own to be judged by.
    """

    by_name: tuple[str, ...]
    by_value: tuple[str, ...] = ()
    """These are summed for each distinct value of the weights, which no layout or fusing changes."""
    inputs: bool = True
    replay_draws: bool = False
    """A layer that runs again during the backward pass gets the random state that it first had."""
    spots: Mapping[str, Spot] = field(default_factory=dict)
    """By path, the outputs of which this rank has a piece. It gets that piece of the direction."""
    weight: float = 1.0
    """The direction is multiplied by this."""


@dataclass(frozen=True)
class BackwardFacts:
    unreached: frozenset[str]
    """The wanted parameters that get no gradient."""
    redraws: str | None
    """The module that draws new random numbers during the backward pass."""


class Backward(Runner):
    """Its outputs are gradients. Its calls come in backward order, from output to input gradients."""

    @abstractmethod
    def facts(self, inputs: Inputs) -> BackwardFacts: ...


class Differentiable(Capability):
    @abstractmethod
    def backward(self, wanted: Wanted) -> Backward:
        """Of one random direction through the outputs, which depends on their shapes alone."""
