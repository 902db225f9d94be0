"""`stillsame.summary`."""

from __future__ import annotations

from dataclasses import replace

from stillsame.api import arguments
from stillsame.api.guards import guarded
from stillsame.backends.registry import running
from stillsame.core.capabilities.summary import Summarisable
from stillsame.core.runner import Runner
from stillsame.errors import UsageError
from stillsame.report.summary import Summary
from stillsame.report.summary_builder import build_summary


@guarded
def summary(model: object, inputs: object = None, *, depth: int | None = None) -> Summary:
    """What is in this model? Nothing about it changes, and without inputs it does not run.

    Args:
        inputs: a tuple of positional arguments, a mapping of keyword arguments, or the one argument.
            They give each layer's output shapes, with no real arithmetic where that can be avoided.
        depth: how many levels of the tree the text shows; by default, as many as keep it short.
    """
    if depth is not None and (type(depth) is not int or depth < 0):
        raise UsageError(f"depth is {depth!r}. Give the number of levels to show, such as 2.")
    with running(model, "model") as runner:
        return summary_of(runner, inputs, depth)


def summary_of(runner: Runner, inputs: object, depth: int | None) -> Summary:
    if not isinstance(runner, Summarisable):
        raise UsageError(f"{runner.info.name} {Summarisable.missing}. Give the model that it came from.")
    outline = runner.outline(None if inputs is None else arguments.one_batch(inputs))
    return replace(build_summary(outline), depth=depth)
