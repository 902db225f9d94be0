"""A model's backward pass, as a runner that the judge can run like any other."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.arrays import Copier
from stillsame.backends.torch.backward.gradients import Gradients, pull_back
from stillsame.backends.torch.backward.hooks import GradientRecorder, RedrawWatcher
from stillsame.backends.torch.branch import Branch
from stillsame.backends.torch.float64.precision import Precision
from stillsame.backends.torch.run import calling, sources
from stillsame.backends.torch.state.attributes import layer_type, transplant
from stillsame.backends.torch.training import differentiable
from stillsame.core.capabilities import Inspectable
from stillsame.core.capabilities.differentiation import Backward, BackwardFacts, Wanted
from stillsame.core.padding import Padding
from stillsame.core.run import ROOT, Arithmetic, Call, Run
from stillsame.core.runner import NATIVE, Inputs, Plan, RunnerInfo
from stillsame.core.state import ModelState


@dataclass(frozen=True)
class TorchBackward(Backward, Inspectable):
    forward: Branch
    wanted: Wanted
    forward_info: RunnerInfo
    settings: ModelState

    @property
    def info(self) -> RunnerInfo:
        return replace(self.forward_info, exported=False, operators=False, editable=False)

    def model_state(self) -> ModelState:
        return self.settings

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        return self._pass(inputs, plan, watch_draws=self.wanted.replay_draws)[0]

    def facts(self, inputs: Inputs) -> BackwardFacts:
        return self._pass(inputs, NATIVE, watch_draws=True)[1]

    def _pass(self, inputs: Inputs, plan: Plan, *, watch_draws: bool) -> tuple[Run, BackwardFacts]:
        if plan.precision == "float64" and (wide := self.forward.in_float64(inputs)) is not self.forward:
            return replace(self, forward=wide)._pass(inputs, plan, watch_draws=watch_draws)
        model = self.forward.model
        with self.forward.restoring() as active, ExitStack() as stack:
            modules = active.modules
            for pair in plan.edits.attributes:
                transplant(pair, modules, lambda tensor: tensor)
            given = self.forward.prepare(inputs)
            top = modules.get("")
            source = sources.definition(top if isinstance(model, nn.Module) else model)
            recorded = Copier().tree(calling.by_name(model, given))
            root = Call(ROOT, "function" if top is None else layer_type(top), source, None, recorded)
            gradients = Gradients(modules, self.wanted)
            recorder, redraws = (
                GradientRecorder(root, plan.edits),
                RedrawWatcher(replay=self.wanted.replay_draws),
            )
            precision = None
            stack.enter_context(torch.enable_grad())
            stack.enter_context(differentiable(modules.values()))
            if plan.layers or watch_draws or plan.precision != "native":
                stack.enter_context(private.without_compilation())
            if plan.precision != "native":
                precision = Precision(plan, self.forward.placement.dtype or torch.get_default_dtype())
                given = calling.copied(given, precision.lifted_input)
                precision.widen_in_place(modules.values())
                precision.widen_shards(modules.values())
                gradients.follow(modules)
            if plan.layers:
                recorder.attach(modules)
            if watch_draws:
                redraws.attach(modules)
            try:
                with precision.active() if precision else ExitStack():
                    given = gradients.watching(model, given) if self.wanted.inputs else given
                    outputs = recorder.forward(lambda: model(*given.args, **given.kwargs))
                    with redraws.during_backward():
                        pull_back(outputs, Padding.of(recorded), self.wanted)
            except Exception as error:  # whatever the model raises is a finding about the model
                return Run(root, sources.failure_of(error, modules)), BackwardFacts(frozenset(), None)
            gradients.fill_in(root, plan.edits.swap)
            facts = BackwardFacts(gradients.unreached(), redraws.where)
        return Run(root, arithmetic=precision.arithmetic() if precision else Arithmetic()), facts


def backward_of(forward: Branch, wanted: Wanted, info: RunnerInfo, model_state: ModelState) -> TorchBackward:
    """Weights are left out of its state: where they differ they are another layout of the same ones."""
    settings = {
        path: attribute for path, attribute in model_state.attributes.items() if attribute.role != "parameter"
    }
    return TorchBackward(forward, wanted, info, replace(model_state, attributes=settings))
