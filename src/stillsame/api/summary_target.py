"""Loads a target and summarises it, with inputs if any can be had."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from stillsame.api.guards import guarded
from stillsame.api.summary_model import summary_of, summary_of_checkpoint, summary_of_model
from stillsame.backends.registry import Opened
from stillsame.core import progress
from stillsame.errors import UsageError
from stillsame.report.summary import Flag, Summary
from stillsame.targets.inputs.choose import ChosenInputs, choose_inputs
from stillsame.targets.inputs.files import require_readable
from stillsame.targets.load import load_target
from stillsame.targets.remote_proxy import RemoteProxy
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Target, Trust
from stillsame.targets.user_code import running_user_code


def summarise_target(
    spec: TargetSpec,
    *,
    device: str | None,
    python: Path | None,
    depth: int | None,
    inputs_file: Path | None,
    trust: Trust,
    given: object = None,
) -> Summary:
    if spec.kind in ("weights", "gguf"):
        return summary_of_checkpoint(spec, trust, depth, has_inputs=inputs_file is not None)
    require_readable([inputs_file], trust)
    target = load_target(spec, trust, device, python)
    if isinstance(target.model, Opened) and target.model.module is None:
        raise UsageError(f"summary cannot list the graph in {spec.label}. Give the model that it came from.")
    inputs = _inputs(target, inputs_file, trust) if given is None else ChosenInputs(given)
    if target.reset is not None and inputs.first is not None:
        with running_user_code(f"The reset of {spec.label}"):
            target.reset(target.model)
    progress.announce("listing the layers")
    if isinstance(target.model, RemoteProxy):
        found = summary_of(target.model.runner, inputs.first, depth)
    else:
        found = guarded(summary_of_model)(target.model, inputs.first, depth)
    loading = [Flag(f.kind, [f.where] if f.where else [], f.message) for f in target.findings]
    notes = [*target.notes, *inputs.notes, *found.notes]
    if inputs.more:
        notes.append(f"The shapes are those for the first batch in {inputs_file}.")
    return replace(found, flags=[*loading, *found.flags], notes=notes)


def _inputs(target: Target, file: Path | None, trust: Trust) -> ChosenInputs:
    try:
        return choose_inputs((target,), file, trust)
    except UsageError as lack:
        if file is not None:
            raise
        return ChosenInputs(None, notes=[str(lack)])
