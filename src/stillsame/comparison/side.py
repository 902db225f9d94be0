"""One model on one batch of inputs, with the runs made of it so far."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from stillsame.core.capabilities import BindsInputs, needs
from stillsame.core.padding import Padding
from stillsame.core.run import Failure, Run
from stillsame.core.runner import Inputs, Plan, Runner
from stillsame.core.values import Tree


class Side:
    def __init__(self, runner: Runner, inputs: Inputs) -> None:
        self.runner = runner
        self.inputs = inputs
        self._runs: dict[tuple[str, str | None, bool], Run] = {}

    @cached_property
    def native(self) -> Run:
        """The untouched run, with no hook on the model. Verdicts are about this one."""
        return self.run(Plan())

    @cached_property
    def padding(self) -> Padding:
        """The positions that a mask among the inputs excludes."""
        return Padding.of(self.native.root.inputs)

    def run(self, plan: Plan) -> Run:
        """As deep as the runner can be seen. A precision or an edit that it lacks is a failed run."""
        info = self.runner.info
        if not plan.backward and (refusal := info.refusal(plan := info.visible(plan))):
            return Run(replace(self.native.root, outputs=None), Failure(refusal, None, None, None, []))
        return self.runner.run(self.inputs, plan)

    def given(self, values: Tree) -> Side:
        """The same model, with other arrays under these paths of its inputs."""
        return Side(self.runner, needs(self.runner, BindsInputs).edited_inputs(self.inputs, values))

    def baseline(self, plan: Plan, *, layers: bool = False) -> Run:
        """The run at the plan's precision with nothing edited, made once."""
        recorded = self._runs.get((plan.precision, plan.round_to, True))
        key = (plan.precision, plan.round_to, layers)
        if recorded is None and key not in self._runs:
            self._runs[key] = self.run(replace(plan, layers=layers))
        return recorded or self._runs[key]

    def has_recorded(self, plan: Plan) -> bool:
        return (plan.precision, plan.round_to, True) in self._runs

    def forget(self) -> None:
        """Drop all but the native run: recorded layers are large."""
        self._runs.clear()
