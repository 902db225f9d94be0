"""For a function that takes a file or a text, and calls a network on the tensors that it makes of it."""

from __future__ import annotations

from abc import abstractmethod

from stillsame.core.capabilities import Capability
from stillsame.core.runner import Inputs, Runner
from stillsame.core.values import Tree


class Preprocesses(Capability):
    missing = "does not show what its network is given"

    @abstractmethod
    def network_inputs(self, inputs: Inputs) -> Tree | None:
        """What the first network that it calls is given. None for tensors, or if no network is seen."""

    @abstractmethod
    def feeding(self, values: Tree) -> Runner:
        """The same function, whose network gets these values under those paths."""
