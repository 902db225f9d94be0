"""`stillsame.record`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from stillsame.api import arguments, sharded
from stillsame.api.guards import guarded
from stillsame.backends.distributed import share_of
from stillsame.backends.registry import running
from stillsame.comparison.side import Side
from stillsame.core.runner import Inputs, Runner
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
        model: a module, another callable, or the path of an exported file.
        inputs: a tuple of positional arguments, a mapping of keyword arguments, or the one argument.
        path: the file to write. A trace that is already there is replaced whole or not at all.
        batches: more inputs to record.
        reset: called with the model before each run, for models that carry state on purpose.
        full: keep every weight and every layer's results whole, beside their sketches.
    """
    file = as_path(path, "path")
    require_writable(file)
    write_trace(recorded(model, inputs, batches=batches, reset=reset, full=full), file)


def recorded(
    model: object,
    inputs: object,
    *,
    batches: Iterable[object] | None,
    reset: Callable[[Any], object] | None,
    full: bool,
) -> Trace:
    arguments.require_functions(reset=reset)
    with running(model, "model", reset) as runner:
        return _trace(runner, arguments.all_batches(inputs, batches), full=full)


def _trace(runner: Runner, batches: list[Inputs], *, full: bool) -> Trace:
    if (share := share_of(runner)) is not None:
        return sharded.record(share, batches, full=full)
    sides = [Side(runner, batch) for batch in batches]
    for side in sides:
        arguments.require_fitting_inputs(side, "The model")
    return trace_of(runner, sides, full=full)
