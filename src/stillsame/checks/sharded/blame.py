"""Adds to a located fault the ranks that have it, and the reduction that explains it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stillsame.backends.ranks.subject import Spread
from stillsame.backends.ranks.team import named
from stillsame.causes.scene import Cause, Scene
from stillsame.checks.results import Result
from stillsame.judge.contrast import contrast
from stillsame.judge.fault import Fault
from stillsame.judge.side import Side
from stillsame.report import Finding
from stillsame.trace.gap import measure
from stillsame.trace.pieces import Joined, Piece
from stillsame.trace.values import Array, Leaf, paired_paths

# Beside a gap, one this many times smaller is rounding. It only chooses words; the verdict is measured.
NEGLIGIBLE = 0.02


def judged(reference: Side, spread: Side, scene: Scene, tolerance: float | None) -> Result:
    subject = spread.subject
    assert isinstance(subject, Spread)
    outcome = contrast(reference, spread, tolerance)
    result = Result.of(outcome, scene)
    both = zip(result.findings, outcome.faults, strict=True)
    result.findings = [_with_ranks(finding, fault, subject, scene) for finding, fault in both]
    return result


def _with_ranks(finding: Finding, fault: Fault, subject: Spread, scene: Scene) -> Finding:
    pairs = [(x, y) for x, y in _values(fault) if isinstance(x, Array) and isinstance(y, Joined)]
    if not pairs:
        return finding
    expected, found = max(pairs, key=lambda pair: measure(*pair).relative)
    if not (ranks := ranks_apart(expected, found)):
        return finding
    if fault.nature == "code" and (reduction := _reduction(expected, found, subject, scene)):
        finding = replace(finding, kind=reduction.kind, message=reduction.message, fix=reduction.fix)
    return on_ranks(finding, ranks)


def on_ranks(finding: Finding, ranks: list[int]) -> Finding:
    message = f"{finding.message} (on {named(ranks)})"
    return replace(finding, message=message, evidence={**finding.evidence, "ranks": ranks})


def _values(fault: Fault) -> Iterator[tuple[Leaf, Leaf]]:
    """Both sides' values where the difference first shows."""
    if fault.slots:
        a, b = (slot.read(None) if slot else {} for slot in (fault.slots[0].a, fault.slots[0].b))
    elif fault.reached is not None:
        a, b = fault.reached.a.inputs, fault.reached.b.inputs
    elif fault.call is not None:
        a, b = fault.call.a.outputs or {}, fault.call.b.outputs or {}
    else:
        return
    yield from ((a[path_a], b[path_b]) for path_a, path_b in paired_paths(a, b))


def ranks_apart(expected: Array, found: Joined) -> list[int]:
    def gap(own: Array) -> float:
        if not isinstance(own, Piece):
            return measure(expected, own).distance
        if own.spot.weight is not None or own.spot.whole != expected.data.shape:  # no term can be told apart
            return measure(expected, found).distance
        return measure(Array(own.spot.cut(expected.data), expected.dtype), own).distance

    gaps = {rank: gap(own) for rank, own in found.held.items()}
    return [rank for rank, own in gaps.items() if own and own >= NEGLIGIBLE * max(gaps.values())]


def explains(expected: Array, found: Array, mended: object) -> bool:
    gap = measure(expected, found).distance
    return 0 < gap < np.inf and measure(expected, Array(np.asarray(mended), "")).distance < NEGLIGIBLE * gap


def wrong_factor(expected: Array, found: Array, subject: Spread) -> float | None:
    """The number of ranks, or its inverse, if that is all that sets the two apart."""
    teams = subject.joiner.teams
    counts = {len(teams), len(teams[0]), len(subject.team.ranks)} - {1}
    factors = (factor for count in counts for factor in (count, 1 / count))
    return next((factor for factor in factors if explains(expected, found, found.data / factor)), None)


def scaled(what: str, factor: float, scene: Scene) -> Cause:
    done, due = ("sum", "mean") if factor > 1 else ("mean", "sum")
    return Cause(
        kind="reduction-scale",
        message=f"in {scene.b} {what} {factor:.3g} times those of {scene.a}: a {done} over the ranks stands "
        f"where a {due} is due",
        fix="Divide the sum by the number of ranks."
        if factor > 1
        else "Reduce with a sum, and do not divide.",
    )


def _reduction(expected: Array, found: Joined, subject: Spread, scene: Scene) -> Cause | None:
    what = "gradients" if scene.backward else "results"
    if not expected.inexact:
        return None
    if factor := wrong_factor(expected, found, subject):
        return scaled(f"its {what} are", factor, scene)
    for team in subject.joiner.teams:
        terms = [found.held[rank].data for rank in team if rank in found.held]
        if len(terms) < 2 or any(term.shape != expected.data.shape for term in terms):
            continue
        for word, total in (("sum", np.sum(terms, axis=0)), ("mean", np.mean(terms, axis=0))):
            if explains(expected, found, total):
                return Cause(
                    kind="missing-reduction",
                    message=f"each rank keeps its own {what}, but {scene.a} gives their {word}",
                    fix=f"All-reduce them here, with a {word}.",
                )
    return None
