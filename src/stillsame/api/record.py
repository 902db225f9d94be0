"""`stillsame.record`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from stillsame.api import arguments, sharded
from stillsame.api.guards import guarded
from stillsame.backends.distributed import share_of
from stillsame.backends.registry import running
from stillsame.comparison.side import Side
from stillsame.core.runner import Inputs, Runner
from stillsame.targets.spec import spec_of
from stillsame.traces.file import as_path, require_writable, write_trace
from stillsame.traces.model import Trace
from stillsame.traces.recording import trace_of


@guarded
def record(
    model: object,
    inputs: object,
    path: str | os.PathLike[str],
    *,
    batches: Iterable[object] | None = None,
    reset: Callable[[Any], object] | None = None,
    full: bool = False,
) -> None:
    """Write a trace of the model on these inputs, for `diff` to hold against a later one.

    Args:
        model: a module, another callable, or a target as the command takes it. The trace of a target such
            as "hf:distilbert/distilgpt2" also holds what its tokenizer, template and processors do.
        inputs: a tuple of positional arguments, a mapping of keyword arguments, or the one argument.
            They may be None where the command would make them.
        path: the file to write. A trace that is already there is replaced whole or not at all.
        batches: more inputs to record.
        reset: called with the model before each run, for models that carry state on purpose.
        full: keep every weight and every layer's results whole, beside their sketches.
    """
    file = as_path(path, "path")
    require_writable(file)
    spec = spec_of(model, "model")
    if spec.kind in ("object", "exported"):
        trace = recorded(model, inputs, batches=batches, reset=reset, full=full)
    else:
        from stillsame.api.record_target import recorded_spec

        trace = recorded_spec(spec, inputs, batches, reset, full=full)
    write_trace(trace, file)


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
