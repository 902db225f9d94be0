"""`stillsame.summary`."""

from __future__ import annotations

from dataclasses import replace

from stillsame.api import arguments
from stillsame.api.guards import guarded
from stillsame.backends.registry import runner_for
from stillsame.core.runner import Inputs, Runner
from stillsame.errors import UsageError
from stillsame.report.summary import Summary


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
    runner = runner_for(model, "model")
    return replace(_summary_of(runner, None if inputs is None else arguments.one_batch(inputs)), depth=depth)


def _summary_of(runner: Runner, inputs: Inputs | None) -> Summary:
    from stillsame.backends.jax_keras import summary as layered
    from stillsame.backends.jax_keras.runner import LayeredRunner
    from stillsame.backends.torch.summary import summarise

    if isinstance(runner, LayeredRunner):
        return layered.summarise(runner, inputs)
    return summarise(runner, inputs)
