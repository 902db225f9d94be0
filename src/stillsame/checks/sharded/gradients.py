"""Gradients on many ranks: each layer's own, and then their average over the replicas."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.backends.distributed.backward import DistributedBackward
from stillsame.checks.sharded import blame
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.pipeline import compare_steady_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities.differentiation import PARAMETERS
from stillsame.core.gap import measure
from stillsame.core.pieces import Joined
from stillsame.core.values import Array
from stillsame.report import Finding


def judged(reference: Side, spread: Side, labels: SideLabels, tolerance: float | None) -> Result:
    runner = spread.runner
    assert isinstance(runner, DistributedBackward)
    expected, found = (side.native.outputs.get(PARAMETERS) for side in (reference, spread))
    if not (isinstance(expected, Array) and isinstance(found, Joined)):
        return blame.judged(reference, spread, labels, tolerance)

    def mends(runner: DistributedBackward, mend: Callable[[list[NDArray[Any]]], NDArray[Any]]) -> bool:
        mended = Side(replace(runner, mend=mend, only_parameters=True), spread.inputs)
        return compare_steady_sides(reference, mended, labels, tolerance).agrees

    # One factor on every parameter is one fault, not one a layer.
    if factor := blame.wrong_factor(expected, found, runner):
        cause = blame.scaled("the parameters' gradients are", factor, labels)
        finding = Finding(check=labels.check, kind=cause.kind, where="", message=cause.message, fix=cause.fix)
        mended = mends(runner, lambda each: each[0] / factor)
        return _differs(finding, expected, found, labels, f"divided by {factor:.3g}", confirmed=mended)
    result = blame.judged(reference, spread, labels, tolerance)
    if result.findings or runner.replicas == 1:
        return result
    uneven = Side(runner.uneven(), spread.inputs)
    averaged = compare_steady_sides(reference, uneven, labels, tolerance)
    if not (averaged.findings and isinstance(found := uneven.native.outputs.get(PARAMETERS), Joined)):
        return Result.worst([result, averaged])
    finding = Finding(
        check=labels.check,
        kind="missing-reduction",
        where=_parameter_at_fault(expected, found, runner),
        message="where the replicas' gradients differ, the parameters do not get their mean",
        fix="Call the wrapper and not its .module, outside no_sync(), and see that a communication hook "
        "all-reduces and that no trained parameter is ignored.",
    )
    mended = mends(runner.uneven(), lambda each: np.mean(each, axis=0))
    return _differs(finding, expected, found, labels, "averaged over the ranks", confirmed=mended)


def _differs(
    finding: Finding, expected: Array, found: Joined, labels: SideLabels, undone: str, *, confirmed: bool
) -> Result:
    evidence = {
        "gap": measure(expected, found).relative,
        "when": labels.when,
        "proof": f"{undone}, the gradients {'agree' if confirmed else 'still differ'}",
    }
    finding = replace(finding, confirmed=confirmed, evidence=evidence)
    return Result("differs", findings=[blame.on_ranks(finding, blame.ranks_apart(expected, found))])


def _parameter_at_fault(expected: Array, found: Array, runner: DistributedBackward) -> str:
    """The first that is off, or the model itself if most are."""
    attributes, start, off = runner.weights, 0, []
    for name in (names := runner.wanted[0].by_name):
        end = start + sum(
            leaf.data.size for leaf in attributes[name].read(None).values() if isinstance(leaf, Array)
        )
        gap = measure(Array(expected.data[start:end], ""), Array(found.data[start:end], ""))
        off += [name] if gap.distance > 1e-3 * measure(expected, found).distance else []
        start = end
    return off[0] if 0 < len(off) <= len(names) / 2 else ""
