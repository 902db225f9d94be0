"""`gradients`: two models whose outputs agree also agree going backward."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.pipeline import compare_steady_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import HasStructure, needs, state_of
from stillsame.core.capabilities.differentiation import (
    INPUTS,
    Backward,
    BackwardFacts,
    Differentiable,
    Wanted,
)
from stillsame.core.progress import announce
from stillsame.core.runner import Runner
from stillsame.core.values import Array, narrower_dtype, same_tree, within
from stillsame.report import Finding
from stillsame.wording import listing

_REACH_IT = "Look for a detach(), .data or no_grad block after it, or a reentrant checkpoint around it."


Judge = Callable[[Side, Side, SideLabels, float | None], Result]


def same_gradients(
    a: Side, b: Side, labels: SideLabels, tolerance: float | None, judge: Judge = compare_steady_sides
) -> Result:
    """`judge` is given the two backward passes."""
    runners = a.runner, b.runner
    for name, runner in zip((labels.a, labels.b), runners, strict=True):
        if not isinstance(runner, Differentiable):
            return Result("inconclusive", f"{name} has no backward pass", nothing_to_check=True)
    if untied := _tied_on_one_side(*runners, labels):
        return Result("differs", findings=[untied])
    announce("running both models backward")
    wanted, frozen, unpaired = _paired(*runners, labels, inputs=a.inputs is b.inputs)
    sides = [Side(_backward(side.runner, own), side.inputs) for side, own in zip((a, b), wanted, strict=True)]
    if (failure := sides[0].native.failure) and sides[1].native.failure:
        return Result("inconclusive", f"both backward passes raise: {failure.error}", frozen)
    if not (failure or sides[0].native.outputs):
        why = "there is no trainable parameter or float input to compare"
        return Result("inconclusive", why, frozen, nothing_to_check=True)
    result = _contrasted((a, b), sides, wanted, labels, tolerance, judge)
    if not result.findings and INPUTS in sides[0].native.outputs:
        result = _without_input_gradients((a, b), wanted, labels, tolerance, judge) or result
    if unpaired and not result.findings:
        why = f"{listing(unpaired, limit=3)} could be matched neither by name nor by value"
        result = replace(result, status="inconclusive", reason=why)
    return Result.worst([Result("differs", findings=frozen), result]) if frozen else result


def _without_input_gradients(
    forward: tuple[Side, Side],
    wanted: list[Wanted],
    labels: SideLabels,
    tolerance: float | None,
    judge: Judge,
) -> Result | None:
    """As in training. A reentrant checkpoint reaches its weights only if its input asks for a gradient."""
    wanted = [replace(own, inputs=False) for own in wanted]
    passes = [(_backward(side.runner, own), side.inputs) for side, own in zip(forward, wanted, strict=True)]
    if len({runner.facts(inputs).unreached for runner, inputs in passes}) == 1:
        return None
    return _contrasted(forward, [Side(*one) for one in passes], wanted, labels, tolerance, judge)


def _tied_on_one_side(a: Runner, b: Runner, labels: SideLabels) -> Finding | None:
    x, y = (needs(side, HasStructure).structure().tensors for side in (a, b))
    for path in (path for path in x if path in y and x[path].trainable):
        first = {x[path].tied_to, y[path].tied_to} - {path}
        if (
            len(first) == 1
            and x[path].tied_to != y[path].tied_to
            and (other := first.pop()) in x
            and other in y
        ):
            return Finding(
                check=labels.check,
                kind="tie-changed",
                where=path,
                message=f"it is tied to {other} in {labels.name('a' if x[path].tied_to == other else 'b')} "
                "alone, so on the other side the two will train apart",
                evidence={"when": labels.when},
                fix="Tie them on both sides, by assigning the one Parameter to both layers.",
            )
    return None


def _backward(runner: Runner, wanted: Wanted) -> Backward:
    assert isinstance(runner, Differentiable)
    return runner.backward(wanted)


def _paired(
    a: Runner, b: Runner, labels: SideLabels, *, inputs: bool
) -> tuple[list[Wanted], list[Finding], list[str]]:
    """What to ask of each side, the parameters that only one trains, and those that have no counterpart."""
    attributes = [state_of(side).attributes for side in (a, b)]
    facts = [needs(side, HasStructure).structure().tensors for side in (a, b)]
    round_to = narrower_dtype(a.info.dtype, b.info.dtype)
    alike = [
        path
        for path, attribute in attributes[0].items()
        if attribute.role == "parameter" and path in facts[0] and path in facts[1] and path in attributes[1]
        if facts[0][path].trainable or facts[1][path].trainable
        if same_tree(attribute.read(round_to), attributes[1][path].read(round_to))
    ]
    one_sided = [path for path in alike if facts[0][path].trainable != facts[1][path].trainable]
    named = tuple(path for path in alike if path not in one_sided and facts[0][path].tied_to == path)
    rest = [
        tuple(p for p, tensor in own.items() if tensor.trainable and tensor.tied_to == p and p not in alike)
        for own in facts
    ]

    def pooled(side: int) -> NDArray[Any]:
        leaves = (leaf for path in rest[side] for leaf in attributes[side][path].read(None).values())
        return np.sort(np.concatenate([[], *(x.data.ravel() for x in leaves if isinstance(x, Array))]))

    by_value = np.array_equal(pooled(0), pooled(1))
    frozen = [
        Finding(
            check=labels.check,
            kind="gradient-missing",
            where=path,
            message=f"it is frozen in {labels.b if facts[0][path].trainable else labels.a} alone",
            evidence={"when": labels.when, **({"also_at": one_sided[1:]} if one_sided[1:] else {})},
            fix="Set requires_grad the same way on both sides.",
        )
        for path in one_sided[:1]
    ]
    wanted = [Wanted(named, own if by_value else (), inputs) for own in rest]
    return wanted, frozen, [] if by_value else list(rest[0] or rest[1])


def _contrasted(
    forward: tuple[Side, Side],
    sides: list[Side],
    wanted: list[Wanted],
    labels: SideLabels,
    tolerance: float | None,
    judge: Judge,
) -> Result:
    if not any(side.native.failure for side in sides) and same_tree(*(s.native.outputs for s in sides)):
        return judge(sides[0], sides[1], labels, None)
    facts = [_backward(s.runner, own).facts(s.inputs) for s, own in zip(forward, wanted, strict=True)]
    for name, own in zip((labels.a, labels.b), facts, strict=True):
        if own.redraws is not None:
            replayed = [
                Side(_backward(side.runner, replace(asked, replay_draws=True)), side.inputs)
                for side, asked in zip(forward, wanted, strict=True)
            ]
            mended = compare_steady_sides(replayed[0], replayed[1], labels, tolerance).agrees
            return Result("differs", findings=[_redrawn(own.redraws, name, labels, confirmed=mended)])
    result = judge(sides[0], sides[1], labels, tolerance)
    result.findings = [_at_parameter(finding, facts, labels) for finding in result.findings]
    return result


def _redrawn(where: str, name: str, labels: SideLabels, *, confirmed: bool) -> Finding:
    proof = f"with its first draws replayed, the gradients {'agree' if confirmed else 'still differ'}"
    return Finding(
        check=labels.check,
        kind="checkpoint-redraws",
        where=where,
        message=f"{name} runs it again in the backward pass with new random numbers, so the gradients are "
        "those of a different forward pass",
        confirmed=confirmed,
        evidence={"when": labels.when, "proof": proof},
        fix="Keep preserve_rng_state=True in checkpoint(), or save and restore the generators in your own.",
    )


def _at_parameter(finding: Finding, facts: list[BackwardFacts], labels: SideLabels) -> Finding:
    """Where all that the layer passes on agrees, a parameter of it that gets no gradient is the place."""
    one_sided = sorted(facts[0].unreached ^ facts[1].unreached)
    own = [path for path in one_sided if within(path, finding.where or "")]
    if not finding.evidence.pop("weights_alone", False) or not own:
        return finding
    more = [path for path in one_sided if path != own[0] and any(within(path, p) for p in _places(finding))]
    evidence = {key: value for key, value in finding.evidence.items() if key != "also_at"}
    return replace(
        finding,
        kind="gradient-missing",
        where=own[0],
        message=f"it gets no gradient in {labels.a if own[0] in facts[0].unreached else labels.b}",
        evidence={**evidence, **({"also_at": more} if more else {})},
        fix=_REACH_IT,
    )


def _places(finding: Finding) -> list[str]:
    return [finding.where or "", *finding.evidence.get("also_at", ())]
