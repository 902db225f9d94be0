"""The run that comes before any check."""

from __future__ import annotations

from stillsame.api import arguments
from stillsame.checks.inputs import on_one_batch
from stillsame.comparison.result import Result, report_of
from stillsame.comparison.side import Side
from stillsame.report import Report


def report_if_it_raises(sides: list[Side], names: list[str]) -> Report | None:
    """None if the model runs on every batch. Otherwise only `inputs` has anything to say."""
    for side in sides:
        arguments.require_fitting_inputs(side, "the model")
        if side.native.failure:
            blocked = Result("inconclusive", "the model does not run on these inputs")
            return report_of({"inputs": on_one_batch(side), **{n: blocked for n in names if n != "inputs"}})
    return None
