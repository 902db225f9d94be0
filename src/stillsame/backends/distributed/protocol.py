"""What a back end provides on each rank."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from stillsame.core.capabilities import BindsInputs, HasStructure, Inspectable, Stateful
from stillsame.core.capabilities.differentiation import Differentiable
from stillsame.core.runner import Inputs


class Mailbox(Protocol):
    """Messages between ranks. They still arrive when a collective has failed."""

    rank: int
    size: int
    timeout: float

    def send(self, to: int, message: bytes) -> None: ...

    def receive(self, sender: int, seconds: float) -> bytes | None:
        """None if nothing came in time."""


@dataclass(frozen=True)
class Role:
    """The part that one rank plays in the model."""

    replica: int
    """Its place among the ranks that would each train on another batch."""
    copies: tuple[int, ...]
    """The ranks that should hold the same plain tensors as this one."""
    synced: frozenset[str]
    """The buffers that the next call overwrites with those of the first replica."""
    private: frozenset[str]
    """The tensors that each rank is meant to have its own of."""
    split_lengths: frozenset[int]
    """The whole lengths of the weights' sharded axes."""


class RankRunner(Inspectable, BindsInputs, Stateful, HasStructure, Differentiable):
    """One rank's share of a model. Any step but `model_state` and `role` may wait for the other ranks."""

    @abstractmethod
    def role(self) -> Role: ...

    @abstractmethod
    def require_whole(self, batches: list[Inputs]) -> None:
        """Refuse inputs that are themselves sharded."""

    @abstractmethod
    def digest(self, inputs: Inputs) -> bytes:
        """Equal for equal inputs, whichever rank holds them."""

    @abstractmethod
    def connected(self) -> AbstractContextManager[Mailbox]:
        """For the length of one call: no collective waits longer than the timeout."""

    @abstractmethod
    def at_rest(self) -> AbstractContextManager[None]:
        """With its weights sharded, and what the wrappers hold put back afterwards."""

    @abstractmethod
    def weight_sums(self, round_to: str | None) -> dict[str, tuple[tuple[int, ...], int, int]]:
        """For each sharded weight: the ranks that share it, and the size and summed bits of this piece."""
