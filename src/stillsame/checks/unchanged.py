"""The checks of `unchanged`: a model as it was, against the same model after the user's code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from stillsame.checks.context import CheckContext, Options, attempted
from stillsame.checks.damage import damage, with_outputs
from stillsame.checks.gradients import same_gradients
from stillsame.comparison.by_name.attributes import differing_attributes
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.causes.values import both_values
from stillsame.comparison.failure import failure_fault
from stillsame.comparison.noise import FLOAT32_UNIT, ROUNDING_SLACK, NoiseBudget, roots
from stillsame.comparison.pipeline import compare_sides
from stillsame.comparison.result import Result, report_of
from stillsame.comparison.side import Side
from stillsame.core.capabilities import (
    BindsInputs,
    HasStructure,
    Trainable,
    after_calls,
    frozen,
    in_eval_mode,
    is_training,
    needs,
    state_of,
)
from stillsame.core.runner import Inputs, Plan, Runner
from stillsame.core.state import AttributePair
from stillsame.core.values import same_tree, within
from stillsame.errors import StepFailed, is_autograd_refusal, refuses_inputs
from stillsame.report import AcceptRules, Finding, Report

_NOW = SideLabels("outputs", "after-block", "the model before", "the model after", "after the block")
_OTHER_MODE = "after the block, in {} mode"
_NEXT_STEP = replace(_NOW, check="training", when="at the next training step")


class ModelBefore:
    def __init__(
        self, look: Callable[[], Runner], batches: list[Inputs], optimizer: object, tolerance: float | None
    ) -> None:
        self._look, self._optimizer = look, optimizer
        live = look()
        self._facts = needs(live, HasStructure).structure(optimizer)
        self._runner = frozen(live)
        self.sides = [
            Side(self._runner, needs(self._runner, BindsInputs).edited_inputs(batch, {})) for batch in batches
        ]
        self._context = CheckContext(self.sides, Options(tolerance=tolerance))
        # Run now, and twice: later, a gap could be the model's own or come from outside it.
        self._repeats = [same_tree(s.native.outputs, self._runner.run(s.inputs).outputs) for s in self.sides]

    def held_against_now(self, accept: AcceptRules) -> Report:
        after = self._look()
        facts = self._facts, needs(after, HasStructure).structure(self._optimizer)
        state = damage(self._runner, after, replace(_NOW, check="state"), facts)
        if any(
            layer.lazy and not facts[1].layers.get(path, layer).lazy
            for path, layer in self._facts.layers.items()
        ):
            why = Result(
                "inconclusive",
                "lazy layers got their weights inside the block; call the model once before it",
            )
            return report_of({"state": state, "outputs": why})
        differences = differing_attributes(state_of(self._runner), state_of(after))
        outputs = attempted(lambda context: self._outputs(after, changed=bool(differences)), self._context)
        merged = with_outputs(state, outputs)
        results = {
            "outputs": replace(outputs, findings=merged.findings),
            "state": state,  # the report joins its findings with those above
        }
        # Findings that are accepted do not answer for the block's other changes.
        unexplained = [pair for pair in differences if not _reported(pair, merged.findings)]
        if merged.findings and not (unexplained and all(map(accept.covers, merged.findings))):
            results["training"] = Result("skipped", "the model has changed already")
        elif unexplained:
            step = attempted(self._next_step, after, unexplained)
            results["training"] = _beyond(merged.findings, step)
        else:
            results["training"] = Result("identical", "no attribute changed")
        return report_of(results)

    def _outputs(self, after: Runner, *, changed: bool) -> Result:
        results = []
        for side, repeats in zip(self.sides, self._repeats, strict=True):
            if failure := side.native.failure:
                raise StepFailed(f"before the block the model already raises {failure.error}")
            now = Side(after, side.inputs)
            if repeats and not same_tree(side.native.outputs, now.native.outputs):
                again = Side(self._runner, side.inputs)
                if not same_tree(side.native.outputs, again.native.outputs):
                    results.append(_from_outside(side, again))
                    side = again
            results.append(compare_sides(side, now, _NOW, self._context.tolerance))
        if changed and not any(result.findings for result in results) and is_training(self._runner):
            labels = replace(_NOW, when=_OTHER_MODE.format("eval"))
            results.append(
                self._context.with_runner(in_eval_mode(self._runner)).held_against(
                    in_eval_mode(after), labels
                )
            )
        return Result.worst(results)

    def _next_step(self, after: Runner, differences: list[AttributePair]) -> Result:
        inputs, plan = self.sides[0].inputs, Plan(backward=True)
        was, now = (
            Side(needs(self._runner, Trainable).in_train_mode(), inputs),
            Side(needs(after, Trainable).in_train_mode(), inputs),
        )
        notes = []
        if failure := was.run(plan).failure:
            why = f"before the block a training step already raises {failure.error}"
            if was.native.failure or not is_autograd_refusal(failure.error):
                return Result("skipped" if refuses_inputs(failure.error) else "inconclusive", why)
            plan, notes = Plan(), [f"Gradients were not compared: {why}."]
        if failure := now.run(plan).failure:
            return Result.of([failure_fault(failure, now, was, plan)], _NEXT_STEP)
        forward = compare_sides(was, now, _NEXT_STEP, self._context.tolerance)
        forward.notes += notes
        if plan.backward and not forward.findings:
            labels = replace(_NEXT_STEP, backward=True)
            backward = same_gradients(was, now, labels, self._context.tolerance)
            if backward.findings or not (backward.agrees or backward.nothing_to_check):
                forward = Result.worst([forward, backward])
        if forward.findings or not was.native.changed_state:
            return forward
        # What the step writes, such as running statistics, shows only in a later evaluation.
        was, now = (Side(in_eval_mode(after_calls(side.runner, inputs, 1)), inputs) for side in (was, now))
        later = compare_sides(was, now, _NEXT_STEP, self._context.tolerance)
        later.findings = [_laid_to_settings(finding, differences) for finding in later.findings]
        return Result.worst([forward, later])


def _places(finding: Finding) -> list[str]:
    return [place for place in (finding.where, *finding.evidence.get("also_at", ())) if place is not None]


def _lies_at(path: str | None, finding: Finding) -> bool:
    if finding.kind == "layer-changed" and path is not None:
        return any(within(path, place) for place in _places(finding))
    return path in _places(finding)


def _reported(pair: AttributePair, findings: list[Finding]) -> bool:
    kinds = {"mode": ("mode-changed",), "hook": ("hook-left", "hook-removed")}.get(pair.attribute.role, ())
    return any(finding.kind in kinds or _lies_at(pair.attribute.path, finding) for finding in findings)


def _beyond(known: list[Finding], step: Result) -> Result:
    """Less what only shows the known findings again."""
    new = [finding for finding in step.findings if not any(_lies_at(finding.where, k) for k in known)]
    if step.status == "differs" and not new:
        return Result("skipped", "it differs only where the model has changed already")
    return replace(step, findings=new)


def _laid_to_settings(finding: Finding, differences: list[AttributePair]) -> Finding:
    """What a step wrote differs because of what the block had changed in that layer."""
    layer = (finding.where or "").rpartition(".")[0]
    pair = next(
        (pair for pair in differences if pair.attribute.module == layer and not pair.attribute.holds_tensors),
        None,
    )
    if pair is None:
        return finding
    name, (phrase, values) = pair.attribute.name, both_values(pair, _NOW)
    return replace(
        finding,
        where=pair.attribute.path,
        message=f"setting {name} {phrase}, so a training step leaves different values in {finding.where}",
        confirmed=False,
        evidence={**{k: v for k, v in finding.evidence.items() if k not in ("proof", "index")}, **values},
        fix=f"Put {name} back afterwards, or work on a copy.",
    )


def _from_outside(then: Side, now: Side) -> Result:
    """The model, put back as it was, no longer gives what it gave."""
    noise = NoiseBudget(then.padding, floor=FLOAT32_UNIT)
    noise.add_noise("b", now.native, now.run(Plan("float64")), ROUNDING_SLACK)
    if not now.native.failure and not noise.differ(roots(then.native, now.native)):
        return Result(
            "rounding", "something outside the model, such as the thread count, changed its rounding"
        )
    finding = Finding(
        check="outputs",
        kind="process-changed",
        where=None,
        message="the outputs changed, and stay so with the model put back: the cause lies outside it",
        evidence={
            "when": _NOW.when,
            "output": "the outputs",
            "gap": noise.largest(roots(then.native, now.native)),
        },
        fix="Look for a global, a class attribute or a torch setting that the block changes.",
    )
    return Result("differs", findings=[finding])
