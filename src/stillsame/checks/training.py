"""`training`: the round trips again, after a move and a little training. Untrained models hide faults."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from stillsame.checks import device, in_memory, saving
from stillsame.checks.context import CheckContext, attempted, is_refusal
from stillsame.comparison.result import Result
from stillsame.core.capabilities import Movable, Trainable, for_one_step, needs
from stillsame.core.progress import announce
from stillsame.core.runner import Runner
from stillsame.errors import NotApplicable, StepFailed, is_autograd_refusal
from stillsame.report import Finding
from stillsame.wording import listing

_STEPS = 2
_TRAINED = Result.does_not_apply("no round trip applies")
_OTHER_STATE_FORMATS = ("safetensors", "hdf5")
_ROUND_TRIPS = {
    "state-dict": saving.state_dict,
    "safetensors": saving.safetensors,
    "hdf5": saving.hdf5,
    "pretrained": saving.pretrained,
    "checkpoint": saving.checkpoint,
    "pickle": saving.pickle,
    "deepcopy": in_memory.deepcopy,
    "device": device.there_and_back,
    "dtype": in_memory.dtype,
}


def run(context: CheckContext) -> Result:
    context.require_module()
    context.forget_fresh()
    runner, how_trained = _moved_and_trained(context)
    trained = context.with_runner(runner)
    if failure := trained.sides[0].native.failure:
        raise StepFailed(f"after a move and some training the model raises {failure.error}")
    results: dict[str, Result] = {}
    for name, round_trip in _ROUND_TRIPS.items():
        if name in _OTHER_STATE_FORMATS and _shown_by_state_dict(name, context, runner, results):
            continue
        announce(f"training: {name}")
        results[name] = attempted(round_trip, trained)
    result = Result.worst([*results.values(), how_trained])
    result.findings = [_after_training(finding) for finding in result.findings]
    before = {name for name, earlier in context.results.items() if earlier.status != "skipped"}
    if refusing := [name for name in results if results[name].status == "skipped" and name in before]:
        result.notes.append(
            f"Once trained, the model is refused by {listing(refusing)}: {results[refusing[0]].reason}."
        )
    return result


def _shown_by_state_dict(
    name: str, context: CheckContext, trained: Runner, results: dict[str, Result]
) -> bool:
    """A format that has carried tensors of these dtypes and ties carries other values in them too."""
    earlier = context.results.get(name)
    return (
        earlier is not None
        and earlier.status == results["state-dict"].status == "identical"
        and _saved_tensors(context.runner) == _saved_tensors(trained)
    )


def _saved_tensors(runner: Runner) -> dict[str, tuple[object, ...]]:
    tensors = needs(runner, Trainable).structure().tensors
    return {path: (facts.dtype, facts.tied_to) for path, facts in tensors.items() if facts.saved}


def _moved_and_trained(context: CheckContext) -> tuple[Runner, Result]:
    """The result says what stood in for a training step that raised, and whether that is enough."""

    def trained(*, train_mode: bool, gradients: bool) -> Runner:
        runner = context.runner
        with suppress(NotApplicable):  # a model spread over devices has been moved already
            runner = for_one_step(needs(runner, Movable).moved("device"))
        inputs = context.sides[0].inputs
        return needs(runner, Trainable).trained(inputs, _STEPS, train_mode=train_mode, gradients=gradients)

    try:
        return trained(train_mode=True, gradients=True), _TRAINED
    except StepFailed as failure:
        why = f"training step on these inputs raises {failure}"
        harmless = is_refusal(failure) or _only_lacks_gradients(context, str(failure))
    try:
        runner, instead = trained(train_mode=False, gradients=True), "the copy was trained in eval mode"
    except StepFailed:
        runner = trained(train_mode=False, gradients=False)
        instead = "the copy's weights were moved at random instead"
    if harmless:
        return runner, replace(_TRAINED, notes=[f"A {why}; {instead}."])
    return runner, Result("inconclusive", f"a {why}; {instead}")


def _only_lacks_gradients(context: CheckContext, error: str) -> bool:
    """The forward pass runs in training mode, and autograd cannot go back through it."""
    if not is_autograd_refusal(error):
        return False
    try:
        runner = needs(context.runner, Trainable).in_train_mode()
    except StepFailed:
        return False
    return runner.run(context.sides[0].inputs).failure is None


def _after_training(finding: Finding) -> Finding:
    when = f"once moved and trained, {finding.evidence.get('when', 'in a round trip')}"
    return replace(finding, check="training", evidence={**finding.evidence, "when": when})
