"""`training`: the round trips again, after a move and a little training. Untrained models hide faults."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from stillsame.checks import deepcopy, device, dtype, files
from stillsame.checks.context import CheckContext, attempted
from stillsame.comparison.result import Result
from stillsame.core.capabilities import Movable, Trainable, needs
from stillsame.core.progress import announce
from stillsame.core.runner import Runner
from stillsame.errors import NotApplicable, StepFailed
from stillsame.report import Finding
from stillsame.wording import listing

_STEPS = 2
_ROUND_TRIPS = {
    "state-dict": files.state_dict,
    "safetensors": files.safetensors,
    "hdf5": files.hdf5,
    "pretrained": files.pretrained,
    "checkpoint": files.checkpoint,
    "pickle": files.pickle,
    "deepcopy": deepcopy.run,
    "device": device.there_and_back,
    "dtype": dtype.run,
}


def run(context: CheckContext) -> Result:
    context.require_module()
    context.forget_fresh()
    runner, notes = _stand_in(context)
    stand_in = context.of_stand_in(runner)
    if failure := stand_in.sides[0].native.failure:
        raise StepFailed(f"after a move and some training the model raises {failure.error}")
    results = {}
    for name, round_trip in _ROUND_TRIPS.items():
        announce(f"training: {name}")
        results[name] = attempted(round_trip, stand_in)
    result = Result.worst(results.values())
    result.findings = [_after_training(finding) for finding in result.findings]
    result.notes += notes
    before = {name for name, earlier in context.results.items() if earlier.status != "skipped"}
    if refusing := [name for name in results if results[name].status == "skipped" and name in before]:
        result.notes.append(
            f"Once trained, the model is refused by {listing(refusing)}: {results[refusing[0]].reason}."
        )
    return result


def _stand_in(context: CheckContext) -> tuple[Runner, list[str]]:
    runner, inputs = context.runner, context.sides[0].inputs
    with suppress(NotApplicable):  # a model spread over devices has been moved already
        runner = needs(runner, Movable).moved("device")
    try:
        return needs(runner, Trainable).trained(inputs, _STEPS, train_mode=True, gradients=True), []
    except StepFailed as failure:
        why = f"A training step on these inputs raises {failure}"
    with suppress(StepFailed):
        trained = needs(runner, Trainable).trained(inputs, _STEPS, train_mode=False, gradients=True)
        return trained, [f"{why}; the stand-in was trained in eval mode."]
    trained = needs(runner, Trainable).trained(inputs, _STEPS, train_mode=False, gradients=False)
    return trained, [f"{why}; the stand-in's weights were moved at random instead."]


def _after_training(finding: Finding) -> Finding:
    when = f"once moved and trained, {finding.evidence.get('when', 'in a round trip')}"
    return replace(finding, check="training", evidence={**finding.evidence, "when": when})
