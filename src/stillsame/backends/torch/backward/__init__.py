"""A model's backward pass, as a subject that the judge can run like any other."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import nn

from stillsame.backends.differentiation import BackwardFacts, Wanted
from stillsame.backends.protocol import NATIVE, Inputs, Plan
from stillsame.backends.torch import calling, private, sources
from stillsame.backends.torch.arrays import Copier
from stillsame.backends.torch.backward.gradients import Gradients, pull_back
from stillsame.backends.torch.backward.redraws import Redraws
from stillsame.backends.torch.backward.taps import Taps
from stillsame.backends.torch.branch import Branch
from stillsame.backends.torch.census import layer_type, transplant
from stillsame.backends.torch.precision import Precision
from stillsame.trace.padding import Padding
from stillsame.trace.run import ROOT, Arithmetic, Call, Run
from stillsame.trace.state import Census


@dataclass(frozen=True)
class TorchBackward:
    forward: Branch
    wanted: Wanted
    dtype: str | None
    settings: Census
    exported = False

    def census(self) -> Census:
        return self.settings

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        return self._pass(inputs, plan, watch_draws=self.wanted.replay_draws)[0]

    def facts(self, inputs: Inputs) -> BackwardFacts:
        return self._pass(inputs, NATIVE, watch_draws=True)[1]

    def _pass(self, inputs: Inputs, plan: Plan, *, watch_draws: bool) -> tuple[Run, BackwardFacts]:
        model = self.forward.model
        with self.forward.visit() as visit, ExitStack() as stack:
            modules = visit.modules
            for pair in plan.edits.slots:
                transplant(pair, modules, lambda tensor: tensor)
            given = self.forward.prepare(inputs)
            top = modules.get("")
            source = sources.definition(top if isinstance(model, nn.Module) else model)
            recorded = Copier().tree(calling.by_name(model, given))
            root = Call(ROOT, "function" if top is None else layer_type(top), source, None, recorded)
            gradients = Gradients(modules, self.wanted)
            taps, redraws = Taps(root, plan.edits), Redraws(replay=self.wanted.replay_draws)
            precision = None
            stack.enter_context(torch.enable_grad())
            if plan.layers or watch_draws or plan.precision != "native":
                stack.enter_context(private.without_compilation())
            if plan.precision != "native":
                precision = Precision(plan, self.forward.placement.dtype or torch.get_default_dtype())
                given = calling.copied(given, precision.lifted_input)
                precision.widen_in_place(modules.values())
                precision.widen_shards(modules.values())
                gradients.follow(modules)
            if plan.layers:
                taps.attach(modules)
            if watch_draws:
                redraws.attach(modules)
            try:
                with precision.active() if precision else ExitStack():
                    given = gradients.watching(model, given) if self.wanted.inputs else given
                    outputs = taps.forward(lambda: model(*given.args, **given.kwargs))
                    with redraws.during_backward():
                        pull_back(outputs, Padding.of(recorded), self.wanted)
            except Exception as error:  # whatever the model raises is a finding about the model
                return Run(root, sources.failure_of(error, modules)), BackwardFacts(frozenset(), None)
            gradients.fill_in(root, plan.edits.swap)
            facts = BackwardFacts(gradients.unreached(), redraws.where)
        return Run(root, arithmetic=precision.arithmetic() if precision else Arithmetic()), facts


def backward_of(forward: Branch, wanted: Wanted, dtype: str | None, census: Census) -> TorchBackward:
    """Weights are left out of the census: where they differ they are another layout of the same ones."""
    settings = {path: slot for path, slot in census.slots.items() if slot.role != "parameter"}
    return TorchBackward(forward, wanted, dtype, replace(census, slots=settings))
