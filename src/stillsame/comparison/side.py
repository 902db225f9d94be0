"""One model on one batch of inputs, with the runs made of it so far."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial

from stillsame.comparison.mask_axes import MaskAxes
from stillsame.core.capabilities import BindsInputs, needs
from stillsame.core.padding import Padding
from stillsame.core.run import Failure, Run
from stillsame.core.runner import NATIVE, Inputs, Plan, Runner
from stillsame.core.values import Tree
from stillsame.errors import NotApplicable, StepFailed, UsageError, raise_if_out_of_resources


class Side:
    def __init__(self, runner: Runner, inputs: Inputs, precision: str | None = None) -> None:
        """`precision` is what the user says that it works in."""
        self.precision = precision or runner.info.precision
        self.runner = runner
        self.inputs = inputs
        self._runs: dict[tuple[str, str | None, bool], Run] = {}

    @cached_property
    def native(self) -> Run:
        """The untouched run, with no hook on the model. Verdicts are about this one."""
        return self.run(Plan())

    @cached_property
    def padding(self) -> Padding:
        """The positions that a mask among the inputs excludes, on the axes shown to be its own."""
        masks = Padding.of(self.native.root.inputs).masks
        if not masks:
            return Padding({})
        # A compiled model would compile again for another length.
        resized = Plan("plain") if self.runner.info.float64 else NATIVE
        reruns = [partial(_outputs_given, self.runner, self.inputs, plan) for plan in (resized, NATIVE)]
        return Padding(
            masks, {name: MaskAxes(name, real, self.native, *reruns) for name, real in masks.items()}
        )

    def run(self, plan: Plan) -> Run:
        """As deep as the runner can be seen. A precision or an edit that it lacks is a failed run."""
        info = self.runner.info
        if not plan.backward and (refusal := info.refusal(plan := info.visible(plan))):
            return Run(replace(self.native.root, outputs=None), Failure(refusal, None, None, None, []))
        return self.runner.run(self.inputs, plan)

    def given(self, values: Tree) -> Side:
        """The same model, with other arrays under these paths of its inputs."""
        inputs = needs(self.runner, BindsInputs).edited_inputs(self.inputs, values)
        return Side(self.runner, inputs, self.precision)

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


def _outputs_given(runner: Runner, inputs: Inputs, plan: Plan, values: Tree) -> Tree | None:
    """None if the model does not run on these values. Nothing is then excused on their account."""
    try:
        run = runner.run(needs(runner, BindsInputs).edited_inputs(inputs, values), plan)
    except (NotApplicable, StepFailed, UsageError) as refusal:
        raise_if_out_of_resources(refusal)
        return None
    return None if run.failure else run.outputs
