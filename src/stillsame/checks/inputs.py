"""`inputs`: the model runs on its inputs, and leaves them as they were."""

from __future__ import annotations

from stillsame.checks.context import CheckContext
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.failure import failure_fault
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.run import ROOT, Call
from stillsame.core.runner import Edits, Plan
from stillsame.report import Finding

_LABELS = SideLabels("inputs", "two-models", "the model", "the model")


def run(context: CheckContext) -> Result:
    return Result.worst(map(on_one_batch, context.sides))


def on_one_batch(side: Side) -> Result:
    if failure := side.native.failure:
        return Result.of([failure_fault(failure, side, None)], _LABELS)
    if not side.run(Plan(watch_inputs=True)).written_inputs:
        return Result("identical")
    run = side.run(Plan(layers=True, watch_inputs=True))
    calls = run.calls()
    return Result(
        "differs", findings=[_finding(side, path, calls[key]) for path, key in run.written_inputs.items()]
    )


def _finding(side: Side, path: str, call: Call) -> Finding:
    evidence = {"layer_type": call.layer_type, "input_name": path}
    confirmed = False
    if call.key != ROOT:
        fed = side.run(Plan(layers=True, watch_inputs=True, edits=Edits(feed={call.key: call.inputs})))
        confirmed = not fed.failure and path not in fed.written_inputs
        evidence["proof"] = (
            f"given a copy to work on, it {'leaves' if confirmed else 'does not leave'} the input intact"
        )
    return Finding(
        check="inputs",
        kind="writes-input",
        where=call.key.path,
        source=call.source,
        message=f"it writes into the caller's input {path}, so a second call on it sees different data",
        confirmed=confirmed,
        evidence=evidence,
        fix="Write x = x + y for x += y, turn inplace= off, or clone the input first.",
    )
