"""Summarises a model that is already loaded, or a file of weights."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from stillsame.api import arguments
from stillsame.backends.registry import running
from stillsame.core.capabilities.summary import Summarisable
from stillsame.core.runner import Runner
from stillsame.errors import UsageError
from stillsame.report.summary import Summary
from stillsame.report.summary_builder import build_summary
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Trust
from stillsame.weights.outline import summary_of_weights


def summary_of_model(model: object, inputs: object, depth: int | None) -> Summary:
    with running(model, "model") as runner:
        return summary_of(runner, inputs, depth)


def summary_of_checkpoint(spec: TargetSpec, trust: Trust, depth: int | None, *, has_inputs: bool) -> Summary:
    from stillsame.targets.checkpoints import load_state_dicts, whole

    if spec.kind == "gguf":
        from stillsame.checks.gguf.summary import summary_of_gguf

        return replace(summary_of_gguf(Path(spec.location), has_inputs=has_inputs), depth=depth)
    if has_inputs:
        raise UsageError(f"{spec.label} is a checkpoint, which has no code to run. Leave out the inputs.")
    found, _ = load_state_dicts(spec, trust)
    return replace(summary_of_weights(whole(found, spec.label)), depth=depth)


def summary_of(runner: Runner, inputs: object, depth: int | None) -> Summary:
    if not isinstance(runner, Summarisable):
        raise UsageError(f"{runner.info.name} {Summarisable.missing}. Give the model that it came from.")
    outline = runner.outline(None if inputs is None else arguments.one_batch(inputs))
    return replace(build_summary(outline), depth=depth)
