"""`gradients`: two models whose outputs agree also agree going backward."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.backends.differentiation import INPUTS, Backward, BackwardFacts, Differentiable, Wanted
from stillsame.backends.protocol import Subject
from stillsame.causes.scene import Scene
from stillsame.checks.results import Result
from stillsame.judge.contrast import contrast
from stillsame.judge.side import Side
from stillsame.progress import announce
from stillsame.report import Finding
from stillsame.trace.values import Array, same_tree, unit_roundoff, within
from stillsame.wording import listing

_REACH_IT = "Look for a detach(), .data or no_grad block after it, or a reentrant checkpoint around it."


Judge = Callable[[Side, Side, Scene, float | None], Result]


def _plainly(a: Side, b: Side, scene: Scene, tolerance: float | None) -> Result:
    return Result.of(contrast(a, b, tolerance), scene)


def same_gradients(
    a: Side, b: Side, scene: Scene, tolerance: float | None, judge: Judge = _plainly
) -> Result:
    """`judge` is given the two backward passes."""
    subjects = a.subject, b.subject
    for name, subject in zip((scene.a, scene.b), subjects, strict=True):
        if not isinstance(subject, Differentiable):
            return Result("inconclusive", f"{name} has no backward pass")
    if untied := _tied_on_one_side(*subjects, scene):
        return Result("differs", findings=[untied])
    announce("running both models backward")
    wanted, frozen, unpaired = _paired(*subjects, scene, inputs=a.inputs is b.inputs)
    sides = [
        Side(_backward(side.subject, own), side.inputs) for side, own in zip((a, b), wanted, strict=True)
    ]
    if (failure := sides[0].native.failure) and sides[1].native.failure:
        return Result("inconclusive", f"both backward passes raise: {failure.error}", frozen)
    if not (failure or sides[0].native.outputs):
        return Result("inconclusive", "there is no trainable parameter or float input to compare", frozen)
    result = _contrasted((a, b), sides, wanted, scene, tolerance, judge)
    if not result.findings and INPUTS in sides[0].native.outputs:
        result = _without_input_gradients((a, b), wanted, scene, tolerance, judge) or result
    if unpaired and not result.findings:
        why = f"{listing(unpaired, limit=3)} could be matched neither by name nor by value"
        result = replace(result, status="inconclusive", reason=why)
    return Result.worst([Result("differs", findings=frozen), result]) if frozen else result


def _without_input_gradients(
    forward: tuple[Side, Side], wanted: list[Wanted], scene: Scene, tolerance: float | None, judge: Judge
) -> Result | None:
    """As in training. A reentrant checkpoint reaches its weights only if its input asks for a gradient."""
    wanted = [replace(own, inputs=False) for own in wanted]
    passes = [(_backward(side.subject, own), side.inputs) for side, own in zip(forward, wanted, strict=True)]
    if len({subject.facts(inputs).unreached for subject, inputs in passes}) == 1:
        return None
    return _contrasted(forward, [Side(*one) for one in passes], wanted, scene, tolerance, judge)


def _tied_on_one_side(a: Subject, b: Subject, scene: Scene) -> Finding | None:
    x, y = a.inventory().tensors, b.inventory().tensors
    for path in (path for path in x if path in y and x[path].trainable):
        first = {x[path].tied_to, y[path].tied_to} - {path}
        if (
            len(first) == 1
            and x[path].tied_to != y[path].tied_to
            and (other := first.pop()) in x
            and other in y
        ):
            return Finding(
                check=scene.check,
                kind="tie-changed",
                where=path,
                message=f"it is tied to {other} in {scene.a if x[path].tied_to == other else scene.b} alone, "
                "so on the other side the two will train apart",
                evidence={"when": scene.when},
                fix="Tie them on both sides, by assigning the one Parameter to both layers.",
            )
    return None


def _backward(subject: Subject, wanted: Wanted) -> Backward:
    assert isinstance(subject, Differentiable)
    return subject.backward(wanted)


def _paired(
    a: Subject, b: Subject, scene: Scene, *, inputs: bool
) -> tuple[list[Wanted], list[Finding], list[str]]:
    """What to ask of each side, the parameters that only one trains, and those that have no counterpart."""
    slots, facts = [s.census().slots for s in (a, b)], [s.inventory().tensors for s in (a, b)]
    round_to = (
        max(a.dtype, b.dtype, key=unit_roundoff) if a.dtype and b.dtype and a.dtype != b.dtype else None
    )
    alike = [
        path
        for path, slot in slots[0].items()
        if slot.role == "parameter" and path in facts[0] and path in facts[1] and path in slots[1]
        if facts[0][path].trainable or facts[1][path].trainable
        if same_tree(slot.read(round_to), slots[1][path].read(round_to))
    ]
    one_sided = [path for path in alike if facts[0][path].trainable != facts[1][path].trainable]
    named = tuple(path for path in alike if path not in one_sided and facts[0][path].tied_to == path)
    rest = [
        tuple(p for p, tensor in own.items() if tensor.trainable and tensor.tied_to == p and p not in alike)
        for own in facts
    ]

    def pooled(side: int) -> NDArray[Any]:
        leaves = (leaf for path in rest[side] for leaf in slots[side][path].read(None).values())
        return np.sort(np.concatenate([[], *(x.data.ravel() for x in leaves if isinstance(x, Array))]))

    by_value = np.array_equal(pooled(0), pooled(1))
    frozen = [
        Finding(
            check=scene.check,
            kind="gradient-missing",
            where=path,
            message=f"it is frozen in {scene.b if facts[0][path].trainable else scene.a} alone",
            evidence={"when": scene.when, **({"also_at": one_sided[1:]} if one_sided[1:] else {})},
            fix="Set requires_grad alike on both sides.",
        )
        for path in one_sided[:1]
    ]
    wanted = [Wanted(named, own if by_value else (), inputs) for own in rest]
    return wanted, frozen, [] if by_value else list(rest[0] or rest[1])


def _contrasted(
    forward: tuple[Side, Side],
    sides: list[Side],
    wanted: list[Wanted],
    scene: Scene,
    tolerance: float | None,
    judge: Judge,
) -> Result:
    if not any(side.native.failure for side in sides) and same_tree(*(s.native.outputs for s in sides)):
        return judge(sides[0], sides[1], scene, None)
    facts = [_backward(s.subject, own).facts(s.inputs) for s, own in zip(forward, wanted, strict=True)]
    for name, own in zip((scene.a, scene.b), facts, strict=True):
        if own.redraws is not None:
            replayed = [
                Side(_backward(side.subject, replace(asked, replay_draws=True)), side.inputs)
                for side, asked in zip(forward, wanted, strict=True)
            ]
            mended = contrast(replayed[0], replayed[1], tolerance).status in ("identical", "rounding")
            return Result("differs", findings=[_redrawn(own.redraws, name, scene, confirmed=mended)])
    result = judge(sides[0], sides[1], scene, tolerance)
    result.findings = [_at_parameter(finding, facts, scene) for finding in result.findings]
    return result


def _redrawn(where: str, name: str, scene: Scene, *, confirmed: bool) -> Finding:
    proof = f"with its first draws replayed, the gradients {'agree' if confirmed else 'still differ'}"
    return Finding(
        check=scene.check,
        kind="checkpoint-redraws",
        where=where,
        message=f"{name} runs it again in the backward pass with new random numbers, so the gradients are "
        "those of another forward pass",
        confirmed=confirmed,
        evidence={"when": scene.when, "proof": proof},
        fix="Keep preserve_rng_state=True in checkpoint(), or save and restore the generators in your own.",
    )


def _at_parameter(finding: Finding, facts: list[BackwardFacts], scene: Scene) -> Finding:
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
        message=f"it gets no gradient in {scene.a if own[0] in facts[0].unreached else scene.b}",
        evidence={**evidence, **({"also_at": more} if more else {})},
        fix=_REACH_IT,
    )


def _places(finding: Finding) -> list[str]:
    return [finding.where or "", *finding.evidence.get("also_at", ())]
