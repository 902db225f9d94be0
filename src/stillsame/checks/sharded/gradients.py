"""Gradients on many ranks: each layer's own, and then their average over the replicas."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.backends.differentiation import PARAMETERS
from stillsame.backends.ranks.backward import SpreadBackward
from stillsame.causes.scene import Scene
from stillsame.checks.results import Result
from stillsame.checks.sharded import blame
from stillsame.judge.contrast import contrast
from stillsame.judge.side import Side
from stillsame.report import Finding
from stillsame.trace.gap import measure
from stillsame.trace.pieces import Joined
from stillsame.trace.values import Array


def judged(reference: Side, spread: Side, scene: Scene, tolerance: float | None) -> Result:
    subject = spread.subject
    assert isinstance(subject, SpreadBackward)
    expected, found = (side.native.outputs.get(PARAMETERS) for side in (reference, spread))
    if not (isinstance(expected, Array) and isinstance(found, Joined)):
        return blame.judged(reference, spread, scene, tolerance)

    def mends(subject: SpreadBackward, mend: Callable[[list[NDArray[Any]]], NDArray[Any]]) -> bool:
        mended = Side(replace(subject, mend=mend, only_parameters=True).as_subject, spread.inputs)
        return contrast(reference, mended, tolerance).status in ("identical", "rounding")

    # One factor on every parameter is one fault, not one a layer.
    if factor := blame.wrong_factor(expected, found, subject):
        cause = blame.scaled("the parameters' gradients are", factor, scene)
        finding = Finding(check=scene.check, kind=cause.kind, where="", message=cause.message, fix=cause.fix)
        mended = mends(subject, lambda each: each[0] / factor)
        return _differs(finding, expected, found, scene, f"divided by {factor:.3g}", confirmed=mended)
    result = blame.judged(reference, spread, scene, tolerance)
    if result.findings or subject.replicas == 1:
        return result
    uneven = Side(subject.uneven().as_subject, spread.inputs)
    outcome = contrast(reference, uneven, tolerance)
    if not (outcome.faults and isinstance(found := uneven.native.outputs.get(PARAMETERS), Joined)):
        return Result.worst([result, Result.of(outcome, scene)])
    finding = Finding(
        check=scene.check,
        kind="missing-reduction",
        where=_parameter_at_fault(expected, found, subject),
        message="where the replicas' gradients differ, the parameters do not get their mean",
        fix="Call the wrapper and not its .module, outside no_sync(), and see that a communication hook "
        "all-reduces and that no trained parameter is ignored.",
    )
    mended = mends(subject.uneven(), lambda each: np.mean(each, axis=0))
    return _differs(finding, expected, found, scene, "averaged over the ranks", confirmed=mended)


def _differs(
    finding: Finding, expected: Array, found: Joined, scene: Scene, undone: str, *, confirmed: bool
) -> Result:
    evidence = {
        "gap": measure(expected, found).relative,
        "when": scene.when,
        "proof": f"{undone}, the gradients {'agree' if confirmed else 'still differ'}",
    }
    finding = replace(finding, confirmed=confirmed, evidence=evidence)
    return Result("differs", findings=[blame.on_ranks(finding, blame.ranks_apart(expected, found))])


def _parameter_at_fault(expected: Array, found: Array, subject: SpreadBackward) -> str:
    """The first that is off, or the model itself if most are."""
    slots, start, off = subject.weights, 0, []
    for name in (names := subject.wanted[0].by_name):
        end = start + sum(
            leaf.data.size for leaf in slots[name].read(None).values() if isinstance(leaf, Array)
        )
        gap = measure(Array(expected.data[start:end], ""), Array(found.data[start:end], ""))
        off += [name] if gap.distance > 1e-3 * measure(expected, found).distance else []
        start = end
    return off[0] if 0 < len(off) <= len(names) / 2 else ""
