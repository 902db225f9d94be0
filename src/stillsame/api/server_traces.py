"""Records a running server, and judges two such traces."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from stillsame.backends.servers.discovery import connect
from stillsame.checks.servers.pair import judge_transcripts
from stillsame.checks.servers.stages import server_stages, with_bos_named
from stillsame.checks.servers.transcript import Transcript, transcribe
from stillsame.comparison.result import Result, report_of
from stillsame.errors import UsageError
from stillsame.report import Report
from stillsame.stages.judge import judge_stages, with_stages
from stillsame.stages.recording import record_stages
from stillsame.targets.inputs import server_prompts
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Trust
from stillsame.traces.diff import about_environments, changed_environment
from stillsame.traces.file import is_trace, read_trace
from stillsame.traces.model import Trace


def record_server(
    spec: TargetSpec, inputs: object, batches: Iterable[object] | None, files: Sequence[Path], trust: Trust
) -> tuple[Trace, list[str]]:
    """With notes. A trace among the files gives its prompts."""
    earlier = next((read_trace(file) for file in files if is_trace(file)), None)
    replayed = earlier and _transcript(earlier, str(files[0]))
    given = server_prompts.texts(inputs, batches, () if replayed else files, trust)
    with connect(spec.location, spec.arguments) as server:
        stages = record_stages(server_stages(server), given.probes, earlier.stages if earlier else None)
        prompts = replayed.prompts if replayed else given.prompts
        long = replayed.long_prompt if replayed else server_prompts.long_text([server], None)
        found = transcribe(server, spec.precision, prompts, long, lambda _: True)
    blind = found.answers and not any(answer.steps for answer in found.answers)
    notes = given.notes + ["It gives no log-probabilities, so a diff compares its texts alone."] * bool(blind)
    return Trace(found.environment, None, False, {}, [], [], stages, served=found.to_dict()), notes


def _transcript(trace: Trace, name: str) -> Transcript:
    if trace.served is None:
        raise UsageError(
            f"{name} is a trace of a model, which cannot be compared with one of a server. "
            "Compare the two directly: stillsame compare hf:OWNER/NAME http://HOST:PORT"
        )
    try:
        return Transcript.of_dict(trace.served)
    except ValueError as error:
        raise UsageError(f"{name} is a damaged trace: {str(error)[:120]}. Record it again.") from None


def diff_servers(a: Trace, b: Trace, names: tuple[str, str], tolerance: float | None) -> Report:
    first, second = _transcript(a, names[0]), _transcript(b, names[1])
    if tolerance is not None:
        raise UsageError("Traces of a server take no tolerance, as they hold its own noise. Leave it out.")
    if list(first.prompts) != list(second.prompts):
        raise UsageError(
            f"The traces are of different prompts. Record {names[1]} again, with --inputs {names[0]}."
        )
    stages = {}
    if a.stages and b.stages:
        stages = with_bos_named(judge_stages(a.stages, b.stages, names=names), (a.stages, b.stages), names)
    report = report_on(stages, judge_transcripts(first, second, names), None)
    notes = [*report.notes, *about_environments(changed_environment(a, b), report)]
    return replace(
        report, notes=notes, environments=dict(zip(names, (a.environment, b.environment), strict=True))
    )


def report_on(
    stages: dict[str, Result], network: dict[str, Result], checks: Collection[str] | None
) -> Report:
    """Counts of tokens speak for the tokenizer where no ids do."""
    counted = network.pop("tokenizer", None)
    by_ids = stages.get("tokenizer", Result("skipped"))
    if counted and counted.status != "skipped" and not (by_ids.agrees or by_ids.findings):
        stages = {"tokenizer": counted} | {name: r for name, r in stages.items() if name != "tokenizer"}
    if checks is not None:  # what a run showed on the side is not hidden
        network = {name: r for name, r in network.items() if name in ("outputs", *checks) or r.findings}
    return with_stages(report_of(network), stages)
