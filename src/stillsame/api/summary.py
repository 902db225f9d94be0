"""`stillsame.summary`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePath

from stillsame.api import arguments
from stillsame.api.guards import guarded
from stillsame.backends.registry import running
from stillsame.core.capabilities.summary import Summarisable
from stillsame.core.runner import Runner
from stillsame.errors import UsageError
from stillsame.report.summary import Summary
from stillsame.report.summary_builder import build_summary
from stillsame.targets.inputs.paths import input_file
from stillsame.targets.spec import TargetSpec, spec_of
from stillsame.targets.target import Trust
from stillsame.weights.outline import summary_of_weights


@guarded
def summary(model: object, inputs: object = None, *, depth: int | None = None) -> Summary:
    """What is in this model? Nothing about it changes, and without inputs it does not run.

    Args:
        model: a model, a target as the command takes it, or a state dict.
        inputs: a tuple of positional arguments, a mapping of keyword arguments, or the one argument.
            They give each layer's output shapes, with no real arithmetic where that can be avoided.
        depth: how many levels of the tree the text shows; by default, as many as keep it short.
    """
    if depth is not None and (type(depth) is not int or depth < 0):
        raise UsageError(f"depth is {depth!r}. Give the number of levels to show, such as 2.")
    spec = spec_of(model, "model") if isinstance(model, str | PurePath | Mapping) else None
    if spec is not None and spec.kind in ("weights", "gguf"):
        return summary_of_checkpoint(spec, Trust(), depth, has_inputs=inputs is not None)
    if (target := arguments.to_load(model)) is not None:
        from stillsame.api.summary_target import summarise_target

        file = next(iter(input_file(inputs, None, [target])), None)
        given = None if file else inputs
        return summarise_target(
            target, device=None, python=None, depth=depth, inputs_file=file, trust=Trust(), given=given
        )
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
