"""`stillsame.check`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stillsame.api import arguments
from stillsame.api.check_model import run_battery
from stillsame.checks.context import Options
from stillsame.report import AcceptRules, Report
from stillsame.targets.inputs.paths import input_file
from stillsame.targets.target import Trust


def check(
    model: object,
    inputs: object = None,
    *,
    batches: Iterable[object] | None = None,
    fresh: Callable[[], object] | None = None,
    reset: Callable[[Any], object] | None = None,
    save: Callable[[Any, Path], object] | None = None,
    load: Callable[[Path], object] | None = None,
    checks: str | Iterable[str] | None = None,
    batch_axis: int | None = None,
    dynamic_axes: Mapping[Any, Sequence[int]] | None = None,
    accept: str | Iterable[str] | None = None,
    tolerance: float | None = None,
) -> Report:
    """Does this model survive everything that should leave it alone?

    Args:
        model: a module, another callable, or a target as the command takes it, such as "model.py:build".
        inputs: a tuple of positional arguments, a mapping of keyword arguments, or the one argument.
            With a target, they may be left out, or be the path of a file as for --inputs.
        batches: more inputs to judge.
        fresh: builds a new, untrained instance, as the program that loads the checkpoint would.
        reset: called with the model before each run, for models that carry state on purpose.
        save, load: your own checkpoint code, as `save(model, path)` and `load(path) -> model`.
        checks: the names of the checks to run; by default all but the slow ones, which are
            "compile", "export", "torchscript" and "onnx".
        batch_axis: the inputs' batch axis, if finding it by experiment goes wrong.
        dynamic_axes: for those four, the axes whose size may change, as {input name or position: [axes]}.
        accept: findings that are intended, as "kind" or "kind:where-glob".
        tolerance: the relative gap to allow after a round trip that is lossy on purpose.
    """
    rules = AcceptRules(accept)
    options = Options(
        fresh=fresh,
        save=save,
        load=load,
        batch_axis=batch_axis,
        dynamic_axes=dynamic_axes,
        tolerance=tolerance,
    )
    if (spec := arguments.to_load(model)) is not None:
        from stillsame.api.check_target import check_target

        file = next(iter(input_file(inputs, None, [spec])), None)
        return check_target(
            spec,
            options,
            checks=checks,
            inputs_file=file,
            accept=rules,
            trust=Trust(),
            given=None if file else inputs,
            batches=batches,
            reset=reset,
        )
    return rules.apply(run_battery(model, arguments.all_batches(inputs, batches), reset, checks, options))
