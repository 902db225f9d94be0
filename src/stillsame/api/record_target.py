"""Records a loaded target: its network on the inputs, and its own stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stillsame.api.record_model import recorded
from stillsame.api.server_traces import record_server
from stillsame.errors import UsageError
from stillsame.portable.stages.stage import digest
from stillsame.stages import preprocessing
from stillsame.stages.probes import Probes
from stillsame.stages.recording import record_stages
from stillsame.targets.inputs.choose import ChosenInputs, choose_inputs
from stillsame.targets.inputs.examples import Examples
from stillsame.targets.inputs.files import read_inputs
from stillsame.targets.inputs.paths import input_file
from stillsame.targets.load import load_target
from stillsame.targets.spec import TargetSpec
from stillsame.targets.stages import stages_of
from stillsame.targets.target import Target, Trust
from stillsame.traces.file import is_trace, read_trace
from stillsame.traces.model import Trace

_SPARE_TOKENS = 6


def recorded_spec(
    spec: TargetSpec,
    inputs: object,
    batches: Iterable[object] | None,
    reset: Callable[[Any], object] | None,
    *,
    full: bool,
) -> Trace:
    if spec.kind == "server":
        files = input_file(inputs, None, [spec])
        return record_server(spec, None if files else inputs, batches, files, Trust())[0]
    target = load_target(spec, Trust())
    target.reset = reset or target.reset
    chosen = choose_inputs((target,), None, Trust()) if inputs is None else ChosenInputs(inputs)
    return recorded_target(target, replace(chosen, more=[*chosen.more, *(batches or ())]), None, full=full)


def recorded_target(target: Target, inputs: ChosenInputs, inputs_file: Path | None, *, full: bool) -> Trace:
    if target.findings:  # the trace would be of weights that no checkpoint holds
        first = target.findings[0]
        raise UsageError(f"{target.spec.label} did not load whole: {first.message}. {first.fix}")
    earlier = read_trace(inputs_file).stages if inputs_file is not None and is_trace(inputs_file) else None
    if inputs_file is not None and (inputs.probes.texts or inputs.probes.chats):
        inputs = replace(inputs, probes=_every_text(inputs_file, inputs.probes))
    stages = record_stages(stages_of(target), inputs.probes, earlier)
    origin = _origin(inputs)
    prepared = origin is not None and stages.descriptions.keys() & {"tokenizer", "preprocessing"}
    spare = _spare(inputs.first) if prepared else None
    trace = recorded(
        target.model, inputs.first, batches=inputs.more or None, reset=target.reset, full=full, spare=spare
    )
    return replace(trace, stages=stages, origin=origin)


def _every_text(file: Path, first: Probes) -> Probes:
    """Any text of the batches may be the one that gets other ids."""
    examples = read_inputs(file, Trust())
    if not isinstance(examples, Examples):
        return first
    values = [example.value for example in examples]
    return Probes(texts=values) if first.texts else Probes(chats=values)


def _origin(inputs: ChosenInputs) -> str | None:
    probes = inputs.probes
    if inputs.made_for is None and not (probes.texts or probes.chats or probes.images or probes.audio):
        return None
    return digest([probes.texts, probes.chats, [question.key for question in preprocessing.own(probes)]])


def _spare(batch: Any) -> Any:
    """One row of fixed values, which no tokenizer or processor had a part in."""
    if not isinstance(batch, Mapping):
        return tuple(_fixed("", value) for value in batch)
    return {name: _fixed(name, value) for name, value in batch.items()}


def _fixed(name: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not value.ndim:
        return value
    row = value[:1]
    if row.is_floating_point():
        steps = np.random.RandomState(0).randint(-64, 64, row.shape)  # exact in any dtype
        return (torch.from_numpy(steps) / 64).to(row)
    if name.endswith("input_ids"):
        return torch.arange(5, 5 + _SPARE_TOKENS).to(row)[None]
    if name.endswith("attention_mask") and row.ndim == 2:
        return row.new_ones(1, _SPARE_TOKENS)
    return row.new_zeros(1, _SPARE_TOKENS) if name == "token_type_ids" else row
