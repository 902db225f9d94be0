"""Loads a target and records it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.text import Text

from stillsame.api.record import recorded
from stillsame.cli import terminal
from stillsame.cli.targets.inputs.choose import choose_inputs
from stillsame.cli.targets.load import load_target
from stillsame.cli.targets.spec import TargetSpec
from stillsame.cli.targets.target import Trust
from stillsame.core.state import in_training
from stillsame.errors import UsageError
from stillsame.traces.file import write_trace
from stillsame.traces.model import Trace
from stillsame.wording import count, printable


@dataclass(frozen=True)
class Written:
    path: str
    bytes: int
    layer_calls: int
    notes: list[str]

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
    target = load_target(spec, trust, device, python)
    inputs = choose_inputs((target,), inputs_file, trust)
    if target.findings:  # the trace would be of weights that no checkpoint holds
        raise UsageError(
            f"{spec.label} did not load whole: {target.findings[0].message}. {target.findings[0].fix}"
        )
    trace = recorded(target.model, inputs.first, batches=inputs.more or None, reset=target.reset, full=full)
    write_trace(trace, output)
    calls = sum(len(batch.layers) - 1 for batch in trace.batches)
    return Written(str(output), output.stat().st_size, calls, [*target.notes, *inputs.notes, *_limits(trace)])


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
    if in_training(trace.modes):
        notes.append("It is in training mode, so its random draws are part of the trace.")
    return list(dict.fromkeys(notes))


def print_recorded(work: Callable[[], Written], *, as_json: bool) -> None:
    written = terminal.quietly(work)
    terminal.print_result(written.to_dict(), _render(written), as_json=as_json)


def _render(written: Written) -> Text:
    size = f"{written.bytes / 1e6:,.1f} MB" if written.bytes >= 1e6 else f"{written.bytes / 1e3:,.0f} kB"
    lines = [f"Wrote {written.path}: {count(written.layer_calls, 'layer call')}, {size}."]
    return Text("\n".join(map(printable, [*lines, *(f"note: {note}" for note in written.notes)])))
