"""The backward pass of a model on many ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from stillsame.backends.distributed import requests
from stillsame.backends.distributed.runner import DistributedRunner, Guide
from stillsame.core.capabilities import HasStructure, needs
from stillsame.core.capabilities.differentiation import (
    PARAMETERS,
    Backward,
    BackwardFacts,
    Differentiable,
    Wanted,
)
from stillsame.core.pieces import Joined
from stillsame.core.run import Run
from stillsame.core.runner import NATIVE, Inputs, Plan
from stillsame.core.state import Attribute, ModelState
from stillsame.core.values import Array


class DistributedForward(DistributedRunner, Differentiable):
    def backward(self, wanted: Wanted) -> Backward:
        assert self.guide is not None and isinstance(self.guide.runner, Differentiable)
        tensors = (
            needs(self.guide.runner, HasStructure).structure().tensors.items() if wanted.by_value else ()
        )
        rest = tuple(p for p, t in tensors if t.trainable and t.tied_to == p and p not in wanted.by_name)
        guide = Guide(self.guide.runner.backward(replace(wanted, by_value=rest)))
        own = tuple(replace(wanted, spots=self.joiner.output_spots(rank)) for rank in self.team.ranks)
        joiner = replace(self.joiner, spots={})
        return DistributedBackward(self.team, self.roles, joiner, guide, self.key, own)


@dataclass(frozen=True, eq=False)
class DistributedBackward(DistributedRunner, Backward):
    wanted: tuple[Wanted, ...] = ()
    """By rank."""
    only_parameters: bool = False
    mend: Callable[[list[NDArray[Any]]], NDArray[Any]] | None = None
    """From the parameters' gradients on each rank to those that are judged."""

    @property
    def replicas(self) -> int:
        return len(self.joiner.teams)

    def uneven(self) -> DistributedBackward:
        """Each replica pulls with another weight, whose mean is 1.

        Replicas that are given one batch agree without ever being averaged. These do not.
        """
        step = 0.5 ** (2 * self.replicas - 1).bit_length()
        places = {rank: place for place, team in enumerate(self.joiner.teams) for rank in team}
        weights = (1 + step * (2 * places[rank] + 1 - self.replicas) for rank in self.team.ranks)
        wanted = tuple(replace(own, weight=w) for own, w in zip(self.wanted, weights, strict=True))
        return replace(self, wanted=wanted, only_parameters=True)

    def each(self, request: Callable[..., Any], arguments: list[tuple[object, ...]]) -> list[Any]:
        both = zip(self.wanted, arguments, strict=True)
        return self.team.each_with(requests.backward, [(self.key, w, request, *own) for w, own in both])

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        run = super().run(inputs, replace(plan, layers=False) if self.only_parameters else plan)
        if isinstance(joined := run.outputs.get(PARAMETERS), Joined):
            if self.mend is not None:
                run.outputs[PARAMETERS] = Array(
                    self.mend([x.data for x in joined.held.values()]), joined.dtype
                )
            if self.only_parameters and self.guide is not None:  # the inputs' gradients are each rank's own
                run.root.outputs = {
                    **self.guide.run(inputs, plan).outputs,
                    PARAMETERS: run.outputs[PARAMETERS],
                }
        return run

    def facts(self, inputs: Inputs) -> BackwardFacts:
        facts = self.each(requests.ask, [("facts", inputs)] * len(self.wanted))
        unreached = frozenset[str]().union(*(own.unreached for own in facts))
        return BackwardFacts(unreached, next((own.redraws for own in facts if own.redraws is not None), None))

    def model_state(self) -> ModelState:
        whole = super().model_state()
        return replace(
            whole,
            attributes={
                p: attribute for p, attribute in whole.attributes.items() if attribute.role != "parameter"
            },
        )

    @property
    def weights(self) -> dict[str, Attribute]:
        return super().model_state().attributes
