"""Judges two traces, with neither model nor framework."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from stillsame.comparison.result import Result, report_of
from stillsame.comparison.rules import judge
from stillsame.core.state import in_training
from stillsame.report import AcceptRules, Finding, Report
from stillsame.traces.diff.attributes import WEIGHTS, Change, changed_attributes
from stillsame.traces.diff.evidence import TraceEvidence
from stillsame.traces.diff.pair import Pair
from stillsame.traces.diff.stages import after_the_networks, before_the_networks, on_equal_inputs
from stillsame.traces.model import Trace, Value
from stillsame.wording import listing

_MOST_ENVIRONMENT_SHOWN = 12


def diff_traces(
    a: Trace, b: Trace, names: tuple[str, str], *, tolerance: float | None, rules: AcceptRules
) -> Report:
    stages = before_the_networks(a, b, names)
    pairs, notes = on_equal_inputs(a, b, names, stages)
    environments = dict(zip(names, (a.environment, b.environment), strict=True))
    if not pairs:
        report = report_of({"outputs": Result("inconclusive", "the traces hold no run on equal tensors")})
        return replace(
            rules.apply(after_the_networks(report, a, b, names, stages, [])), environments=environments
        )
    report = report_of({"outputs": Result.worst(judge(TraceEvidence(pair), tolerance) for pair in pairs)})
    changed = changed_environment(a, b)
    others = _spread(report, changed_attributes(pairs[0]))
    if changed and report.findings:
        report.findings[0].evidence["environment"] = changed
    proved = not others and all(_nothing_follows(pair, report.findings) for pair in pairs)
    networks = rules.apply(report, proved=proved)
    report = rules.apply(after_the_networks(report, a, b, names, stages, pairs), proved=proved)
    notes += [*report.notes, *_about_the_models(pairs[0], networks, others)]
    notes = list(dict.fromkeys([*notes, *about_environments(changed, report)]))
    return replace(report, notes=notes, environments=environments)


def changed_environment(a: Trace, b: Trace) -> dict[str, list[str | None]]:
    old, new = ({**trace.environment, "dtype": trace.dtype} for trace in (a, b))
    return {name: [old.get(name), new.get(name)] for name in {**old, **new} if old.get(name) != new.get(name)}


def _nothing_follows(pair: Pair, findings: list[Finding]) -> bool:
    """Each output that differs is what a blamed innermost layer made of equal inputs.

    Any other code that runs after such a layer may have changed too, and a trace holds no code.
    """
    places = {place for f in findings for place in (f.where, *f.evidence.get("also_at", ())) if place}
    blamed = places | {place.rpartition(".")[0] for place in places}
    parents = {layer.parent for side in pair.sides for layer in side.batch.layers}
    theirs = {layer.key: layer for layer in pair.b.batch.layers if layer not in parents}
    explained: set[tuple[object, object]] = set()
    for ours in pair.a.batch.layers:
        other = theirs.get(ours.key)
        if other is None or ours in parents or ours.key.path not in blamed:
            continue
        if list(map(_content, ours.inputs.values())) == list(map(_content, other.inputs.values())):
            made = (map(_content, layer.outputs.values()) for layer in (ours, other))
            explained.update(zip(*made, strict=False))
    a, b = (side.batch.outputs for side in pair.sides)
    outputs = ((_content(x), _content(b.get(path))) for path, x in a.items())
    return all(x == y or (x, y) in explained for x, y in outputs)


def _content(leaf: object) -> object:
    return (leaf.shape, leaf.checksum, leaf.sketch.row.tobytes()) if isinstance(leaf, Value) else leaf


def _spread(report: Report, changes: Iterable[Change]) -> list[str]:
    """List under each finding the later layers with the same change. Returns the places left over."""
    others = []
    for change in changes:
        if any(change.where in (f.where, *f.evidence.get("also_at", ())) for f in report.findings):
            continue
        if beside := [f for f in report.findings if change.where in f.evidence.get("differing_here", ())]:
            _add_attribute(beside[0], change)
        elif finding := next((f for f in report.findings if _is_like(change, f)), None):
            finding.evidence.setdefault("also_at", []).append(change.where)
        else:
            others.append(change.where)
    return others


def _add_attribute(finding: Finding, change: Change) -> None:
    """Another attribute of the blamed layer, which `accept` must cover too."""
    evidence = finding.evidence
    if evidence.get("attribute") == change.name:  # the finding is about it, under the layer's path
        return
    if change.where not in evidence.setdefault("attributes", [finding.where]):
        evidence["attributes"].append(change.where)
    if change.role != finding.kind:
        evidence.setdefault("other_kinds", {})[change.where] = change.role


def _is_like(change: Change, finding: Finding) -> bool:
    evidence = finding.evidence
    if change.role in WEIGHTS:
        return change.role == finding.kind
    same_values = all(evidence.get(side) == change.evidence.get(side) for side in "ab")
    return evidence.get("attribute") == change.name and same_values


def _about_the_models(pair: Pair, report: Report, others: list[str]) -> Iterator[str]:
    training = [side.name for side in pair.sides if in_training(side.trace.modes)]
    if training and report.verdict != "same":
        yield f"The model of {listing(training)} was in training mode, where random draws count too."
    if others and report.verdict == "same":
        yield f"These weights or settings differ, to no effect on these inputs: {listing(others, 4)}."
    elif others:
        yield f"These weights or settings differ too, to an unknown effect: {listing(others, 4)}."


def about_environments(changed: dict[str, list[str | None]], report: Report) -> Iterator[str]:
    # Back ends state different things, and a long list of absences would bury the rest.
    steps = [f"{name} {old} -> {new}" for name, (old, new) in changed.items() if None not in (old, new)]
    if steps:
        yield f"The environments differ: {listing(steps, limit=_MOST_ENVIRONMENT_SHOWN)}."
    elif report.verdict != "same" and not changed:
        yield "The recorded library versions, device and numeric flags are equal."
