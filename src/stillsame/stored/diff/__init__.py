"""Judges two traces, with neither model nor framework."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from stillsame.checks.results import Result, report_of
from stillsame.errors import UsageError
from stillsame.report import AcceptRules, Report
from stillsame.stored.diff.attributes import changed_attributes
from stillsame.stored.diff.inputs import require_same_inputs
from stillsame.stored.diff.pair import Pair, Recorded
from stillsame.stored.diff.verdict import judge
from stillsame.stored.model import Trace
from stillsame.wording import count, listing

_MOST_ENVIRONMENT_SHOWN = 12


def diff_traces(
    a: Trace, b: Trace, names: tuple[str, str], *, tolerance: float | None, rules: AcceptRules
) -> Report:
    if len(a.batches) != len(b.batches):
        raise UsageError(
            f"The traces are not comparable: {names[0]} holds {count(len(a.batches), 'batch', 'batches')} "
            f"and {names[1]} holds {len(b.batches)}. Record the second with --inputs {names[0]}."
        )
    pairs, notes = [], []
    for ours, theirs in zip(a.batches, b.batches, strict=True):
        sides = Recorded(names[0], a, ours), Recorded(names[1], b, theirs)
        rearranged, remarks = require_same_inputs(*sides)
        pairs.append(Pair(*sides, rearranged))
        notes += remarks
    report = report_of({"outputs": Result.worst(judge(pair, tolerance) for pair in pairs)})
    changed = {
        name: [a.environment.get(name), b.environment.get(name)]
        for name in {**a.environment, **b.environment}
        if a.environment.get(name) != b.environment.get(name)
    }
    if changed and report.findings:
        first, *rest = report.findings
        first = replace(first, evidence={**first.evidence, "environment": changed})
        report = replace(report, findings=[first, *rest])
    report = rules.apply(report)
    notes += [*report.notes, *_about_the_models(pairs[0], report), *_about_environments(changed, report)]
    return replace(report, notes=list(dict.fromkeys(notes)))


def _about_the_models(pair: Pair, report: Report) -> Iterator[str]:
    if report.findings and report.verdict == "same":
        yield "What follows an accepted finding could not be judged. Record a new trace to guard it again."
    if training := [side.name for side in pair.sides if any(side.trace.modes.values())]:
        if report.verdict != "same":
            yield f"The model of {listing(training)} was in training mode, where random draws count too."
    named = [place for f in report.findings for place in (f.where, *f.evidence.get("also_at", ()))]
    if others := [path for path in changed_attributes(pair) if path not in named]:
        effect = "whose effect is unknown" if report.verdict != "same" else "to no effect on these inputs"
        yield f"Other weights or settings differ, {effect}: {listing(others, limit=4)}."


def _about_environments(changed: dict[str, list[str | None]], report: Report) -> Iterator[str]:
    # Two frameworks state different things, and a long list of absences would bury the rest.
    ported = "framework" in changed
    steps = [
        f"{name} {old or 'absent'} -> {new or 'absent'}"
        for name, (old, new) in changed.items()
        if not ported or None not in (old, new)
    ]
    if steps:
        yield f"The environments differ: {listing(steps, limit=_MOST_ENVIRONMENT_SHOWN)}."
    elif report.verdict != "same" and not changed:
        yield "The recorded library versions, device and numeric flags are equal."
