"""`stillsame.record`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from stillsame.api.guards import guarded
from stillsame.api.record_model import recorded
from stillsame.targets.spec import spec_of
from stillsame.traces.file import as_path, require_writable, write_trace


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
