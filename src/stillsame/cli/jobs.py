"""What the `record` command does and prints."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.text import Text

from stillsame.api.record_target import recorded_target
from stillsame.api.server_traces import record_server
from stillsame.cli import terminal
from stillsame.core.state import in_training
from stillsame.errors import UsageError
from stillsame.targets.inputs.choose import choose_inputs
from stillsame.targets.inputs.files import require_readable
from stillsame.targets.load import load_target
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Trust
from stillsame.traces.file import write_trace
from stillsame.traces.model import Trace
from stillsame.wording import count, listing, printable


@dataclass(frozen=True)
class Written:
    path: str
    bytes: int
    layer_calls: int
    notes: list[str]
    stages: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def record_target(
    spec: TargetSpec,
    output: Path,
    *,
    full: bool,
    device: str | None,
    python: Path | None,
    inputs_file: Path | None,
    trust: Trust,
) -> Written:
    if spec.kind == "server":
        if full or device or python:
            raise UsageError(
                "A server shows no layers and runs where it is. Leave out --full, --device and --python."
            )
        trace, notes = record_server(spec, None, None, [inputs_file] if inputs_file else [], trust)
    else:
        require_readable([inputs_file], trust)
        target = load_target(spec, trust, device, python)
        inputs = choose_inputs((target,), inputs_file, trust)
        trace = recorded_target(target, inputs, inputs_file, full=full)
        notes = [*target.notes, *inputs.notes]
    write_trace(trace, output)
    calls = sum(len(batch.layers) - 1 for batch in trace.batches)
    notes += _limits(trace)
    return Written(
        str(output), output.stat().st_size, calls, notes, list(trace.stages.answers if trace.stages else ())
    )


def _limits(trace: Trace) -> list[str]:
    """What will weaken a later diff is best learned now, while the model is at hand."""
    notes = []
    for batch in trace.batches:
        if batch.no_float64:
            notes.append(
                f"Its rounding was not measured, as it does not run in float64 ({batch.no_float64})."
            )
        if not batch.repeatable:
            notes.append(
                "It gave two results under one seed, so a diff will be inconclusive. Run check on it."
            )
    for stage, description in (trace.stages.descriptions if trace.stages else {}).items():
        if description.problem:
            notes.append(
                f"Its {stage} stage could not be run ({description.problem}), so a diff will be inconclusive."
            )
    if in_training(trace.modes):
        notes.append("It is in training mode, so its random draws are part of the trace.")
    return list(dict.fromkeys(notes))


def print_recorded(work: Callable[[], Written], *, as_json: bool) -> None:
    written = terminal.quietly(work)
    terminal.print_result(written.to_dict(), _render(written), as_json=as_json)


def _render(written: Written) -> Text:
    size = f"{written.bytes / 1e6:,.1f} MB" if written.bytes >= 1e6 else f"{written.bytes / 1e3:,.0f} kB"
    held = count(written.layer_calls, "layer call") if written.layer_calls else "outputs alone"
    lines = [f"Wrote {written.path}: {held}, {size}."]
    if written.stages:
        lines.append(f"It also holds these stages: {listing(written.stages)}.")
    return Text("\n".join(map(printable, [*lines, *(f"note: {note}" for note in written.notes)])))
