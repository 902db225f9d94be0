"""Adds to a located fault the ranks that have it, and the reduction that explains it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stillsame.backends.distributed.runner import DistributedRunner
from stillsame.backends.distributed.team import named
from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.fault import Fault
from stillsame.comparison.pipeline import compare_steady_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.gap import measure
from stillsame.core.pieces import Joined, Piece
from stillsame.core.values import Array, Leaf, paired_paths
from stillsame.report import Finding

# Beside a gap, one this many times smaller is rounding. It only chooses words; the verdict is measured.
NEGLIGIBLE = 0.02


def judged(reference: Side, spread: Side, labels: SideLabels, tolerance: float | None) -> Result:
    runner = spread.runner
    assert isinstance(runner, DistributedRunner)
    result = compare_steady_sides(reference, spread, labels, tolerance)
    both = zip(result.findings, result.faults, strict=True)
    result.findings = [_with_ranks(finding, fault, runner, labels) for finding, fault in both]
    return result


def _with_ranks(finding: Finding, fault: Fault, runner: DistributedRunner, labels: SideLabels) -> Finding:
    pairs = [(x, y) for x, y in _values(fault) if isinstance(x, Array) and isinstance(y, Joined)]
    if not pairs:
        return finding
    expected, found = max(pairs, key=lambda pair: measure(*pair).relative)
    if not (ranks := ranks_apart(expected, found)):
        return finding
    if fault.nature == "code" and (reduction := _reduction(expected, found, runner, labels)):
        finding = replace(finding, kind=reduction.kind, message=reduction.message, fix=reduction.fix)
    return on_ranks(finding, ranks)


def on_ranks(finding: Finding, ranks: list[int]) -> Finding:
    message = f"{finding.message} (on {named(ranks)})"
    return replace(finding, message=message, evidence={**finding.evidence, "ranks": ranks})


def _values(fault: Fault) -> Iterator[tuple[Leaf, Leaf]]:
    """Both sides' values where the difference first shows."""
    if fault.attributes:
        a, b = (
            attribute.read(None) if attribute else {}
            for attribute in (fault.attributes[0].a, fault.attributes[0].b)
        )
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


def wrong_factor(expected: Array, found: Array, runner: DistributedRunner) -> float | None:
    """The number of ranks, or its inverse, if that is all that sets the two apart."""
    teams = runner.joiner.teams
    counts = {len(teams), len(teams[0]), len(runner.team.ranks)} - {1}
    factors = (factor for count in counts for factor in (count, 1 / count))
    return next((factor for factor in factors if explains(expected, found, found.data / factor)), None)


def scaled(what: str, factor: float, labels: SideLabels) -> Cause:
    done, due = ("sum", "mean") if factor > 1 else ("mean", "sum")
    return Cause(
        kind="reduction-scale",
        message=f"in {labels.b} {what} {factor:.3g} times those of {labels.a}: "
        f"a {done} over the ranks stands "
        f"where a {due} is due",
        fix="Divide the sum by the number of ranks."
        if factor > 1
        else "Reduce with a sum, and do not divide.",
    )


def _reduction(expected: Array, found: Joined, runner: DistributedRunner, labels: SideLabels) -> Cause | None:
    what = "gradients" if labels.backward else "results"
    if not expected.inexact:
        return None
    if factor := wrong_factor(expected, found, runner):
        return scaled(f"its {what} are", factor, labels)
    for team in runner.joiner.teams:
        terms = [found.held[rank].data for rank in team if rank in found.held]
        if len(terms) < 2 or any(term.shape != expected.data.shape for term in terms):
            continue
        for word, total in (("sum", np.sum(terms, axis=0)), ("mean", np.mean(terms, axis=0))):
            if explains(expected, found, total):
                return Cause(
                    kind="missing-reduction",
                    message=f"each rank keeps its own {what}, but {labels.a} gives their {word}",
                    fix=f"All-reduce them here, with a {word}.",
                )
    return None
