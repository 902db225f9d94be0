"""Decides which inputs a command runs on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stillsame.cli.targets.inputs.exported import completed, sized
from stillsame.cli.targets.inputs.files import Prompts, Replay, read_inputs
from stillsame.cli.targets.inputs.fit import check_names, fitted
from stillsame.cli.targets.inputs.made import made_inputs
from stillsame.cli.targets.inputs.tokens import prompt_batches, with_decoder_tokens
from stillsame.cli.targets.pretrained import is_transformers_model
from stillsame.cli.targets.target import Target, Trust
from stillsame.core import progress
from stillsame.errors import UsageError


@dataclass(frozen=True)
class ChosenInputs:
    first: Any
    more: list[Any] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def choose_inputs(targets: Sequence[Target], file: Path | None, trust: Trust) -> ChosenInputs:
    """The file if there is one, else the first target's own inputs, else made ones."""
    progress.announce("preparing inputs")
    if file is not None:
        return _from_file(targets, file, trust)
    if givers := [target for target in targets if target.inputs is not None]:
        labels = list(dict.fromkeys(target.spec.label for target in givers))
        notes = [f"Both sides ran on the inputs of {labels[0]}."] if len(labels) > 1 else []
        return ChosenInputs(givers[0].inputs, notes=notes)
    for target in targets:
        if is_transformers_model(target.model):
            notes = []
            made = completed(sized(made_inputs(target, notes), targets, notes), targets, notes)
            return ChosenInputs(fitted(made, target), notes=notes)
    if all(target.spec.kind == "exported" for target in targets):
        files = " and ".join(dict.fromkeys(target.spec.label for target in targets))
        raise UsageError(f"No inputs can be made for {files}, as for any exported file. Pass --inputs FILE.")
    builder = next(target for target in targets if target.spec.kind != "exported")
    raise UsageError(
        f"{builder.spec.label} gives no inputs. Return (model, inputs) from it, or pass --inputs FILE."
    )


def _from_file(targets: Sequence[Target], file: Path, trust: Trust) -> ChosenInputs:
    content = read_inputs(file, trust)
    target = next((side for side in targets if side.spec.kind != "exported"), targets[0])
    notes: list[str] = []
    if isinstance(content, Prompts):
        reader = next((side for side in targets if is_transformers_model(side.model)), target)
        batches: list[Any] = prompt_batches(content, reader, file)
    else:
        batches = list(content.batches) if isinstance(content, Replay) else [content]
        if is_transformers_model(target.model) and isinstance(batches[0], tuple) and len(batches[0]) == 1:
            batches = [{target.model.main_input_name: only} for (only,) in batches]

    if isinstance(batches[0], dict):
        for side in targets:
            check_names(batches[0], side, file)
        if is_transformers_model(target.model):
            given = len(batches[0])
            batches = [with_decoder_tokens(batch, target.model) for batch in batches]
            if len(batches[0]) > given:
                notes.append(f"{file} holds no decoder_input_ids, so seeded ones were made.")
            batches = [completed(batch, targets, notes) for batch in batches]
    first, *more = (fitted(batch, target, file) for batch in batches)
    return ChosenInputs(first, more, notes)
