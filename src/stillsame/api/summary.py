"""`stillsame.summary`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import PurePath

from stillsame.api import arguments
from stillsame.api.guards import guarded
from stillsame.api.summary_model import summary_of_checkpoint, summary_of_model
from stillsame.errors import UsageError
from stillsame.report.summary import Summary
from stillsame.targets.inputs.paths import input_file
from stillsame.targets.spec import spec_of
from stillsame.targets.target import Trust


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
    return summary_of_model(model, inputs, depth)
