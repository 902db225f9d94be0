"""What `check` and `record` do: load targets, call the library, and add what loading found."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rich.text import Text

from stillsame.api.arguments import all_batches
from stillsame.api.check import run_battery, run_generation_alone
from stillsame.api.compare_targets import with_loading
from stillsame.api.generation import requested
from stillsame.api.record_target import recorded_target
from stillsame.backends.registry import runner_for
from stillsame.backends.remote.same_environment import in_new_process
from stillsame.checks.context import Options
from stillsame.cli import terminal
from stillsame.core.capabilities import Saveable, needs
from stillsame.core.runner import Inputs, Runner
from stillsame.core.state import in_training
from stillsame.report import AcceptRules, Report
from stillsame.targets.inputs.choose import choose_inputs
from stillsame.targets.inputs.files import require_readable
from stillsame.targets.load import load_target
from stillsame.targets.pretrained import is_transformers_model
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Target, Trust
from stillsame.traces.file import write_trace
from stillsame.traces.model import Trace
from stillsame.wording import count, listing, printable


def check_target(
    spec: TargetSpec,
    *,
    device: str | None,
    python: Path | None,
    checks: list[str] | None,
    batch_axis: int | None,
    dynamic_axes: dict[str | int, list[int]] | None,
    inputs_file: Path | None,
    accept: AcceptRules,
    trust: Trust,
) -> Report:
    require_readable([inputs_file], trust)
    target = load_target(spec, trust, device, python)
    decoding = None
    if target.prompt is not None:
        decoding = requested(
            target.model, target.prompt, target.generate, target.settings or {}, reset=target.reset
        )
        if target.inputs is None and inputs_file is None and not is_transformers_model(target.model):
            return accept.apply(with_loading(run_generation_alone(decoding, checks), (target,), []))
    inputs = choose_inputs((target,), inputs_file, trust)
    options = Options(
        fresh=target.fresh,
        save=target.save,
        load=target.load,
        new_process=partial(_reloaded, target, trust, device, python),
        batch_axis=batch_axis,
        dynamic_axes=dynamic_axes,
        generation=decoding,
    )
    report = run_battery(target.model, all_batches(inputs.first, inputs.more), target.reset, checks, options)
    return accept.apply(with_loading(report, (target,), inputs.notes))


def _reloaded(
    target: Target,
    trust: Trust,
    device: str | None,
    python: Path | None,
    checkpoint: Path,
    modes: dict[str, bool],
) -> AbstractContextManager[Runner]:
    """The target in a new process, which shares no global, cache or hash seed with this one."""
    if python is not None:
        return _in_new_worker(target, load_target(target.spec, trust, device, python), checkpoint, modes)
    return in_new_process(partial(_load, target.spec, trust, device, checkpoint, modes))


@contextmanager
def _in_new_worker(
    first: Target, again: Target, checkpoint: Path, modes: dict[str, bool]
) -> Iterator[Runner]:
    runner = again.model.runner
    try:
        runner.link.substitute_unsent(Inputs.of(again.inputs), Inputs.of(first.inputs))
        yield _loaded_anew(runner, None, checkpoint, modes)
    finally:
        runner.link.process.close()


def _load(
    spec: TargetSpec, trust: Trust, device: str | None, checkpoint: Path, modes: dict[str, bool]
) -> Runner:
    target = load_target(spec, trust, device)
    return _loaded_anew(runner_for(target.model, "model", target.reset), target.fresh, checkpoint, modes)


def _loaded_anew(
    runner: Runner, build: Callable[[], object] | None, checkpoint: Path, modes: dict[str, bool]
) -> Runner:
    fresh, _ = needs(runner, Saveable).fresh(build)
    return needs(fresh, Saveable).load("torch", checkpoint, modes).runner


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
    require_readable([inputs_file], trust)
    target = load_target(spec, trust, device, python)
    inputs = choose_inputs((target,), inputs_file, trust)
    trace = recorded_target(target, inputs, inputs_file, full=full)
    write_trace(trace, output)
    calls = sum(len(batch.layers) - 1 for batch in trace.batches)
    notes = [*target.notes, *inputs.notes, *_limits(trace)]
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
    lines = [f"Wrote {written.path}: {count(written.layer_calls, 'layer call')}, {size}."]
    if written.stages:
        lines.append(f"It also holds these stages: {listing(written.stages)}.")
    return Text("\n".join(map(printable, [*lines, *(f"note: {note}" for note in written.notes)])))
