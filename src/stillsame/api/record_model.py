"""Records a model that is already loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from stillsame.api import arguments, sharded
from stillsame.backends.distributed import share_of
from stillsame.backends.registry import running
from stillsame.comparison.side import Side
from stillsame.core.runner import Inputs, Runner
from stillsame.traces.model import Trace
from stillsame.traces.recording import trace_of


def recorded(
    model: object,
    inputs: object,
    *,
    batches: Iterable[object] | None,
    reset: Callable[[Any], object] | None,
    full: bool,
    spare: object = None,
) -> Trace:
    """`spare` is one more batch, which is kept apart, and left out if the model does not take it."""
    arguments.require_functions(reset=reset)
    with running(model, "model", reset) as runner:
        return _trace(runner, arguments.all_batches(inputs, batches), spare, full=full)


def _trace(runner: Runner, batches: list[Inputs], spare: object, *, full: bool) -> Trace:
    if (share := share_of(runner)) is not None:
        return sharded.record(share, batches, full=full)
    sides = [Side(runner, batch) for batch in batches]
    for side in sides:
        arguments.require_fitting_inputs(side, "The model")
    more = None if spare is None else Side(runner, Inputs.of(spare))
    if more is None or more.native.failure:
        return trace_of(runner, sides, full=full)
    trace = trace_of(runner, [*sides, more], full=full)
    return replace(trace, batches=trace.batches[:-1], spare=trace.batches[-1])
