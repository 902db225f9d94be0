"""What every check is given: the model, its inputs, and the work that checks share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from stillsame.backends.protocol import Subject
from stillsame.causes.scene import Scene
from stillsame.checks.results import Result
from stillsame.judge.contrast import contrast
from stillsame.judge.side import Side
from stillsame.trace.values import same_tree


@dataclass
class Trial:
    sides: list[Side]
    """The model on each batch."""
    build: Callable[[], object] | None = None
    tolerance: float | None = None

    @property
    def subject(self) -> Subject:
        return self.sides[0].subject

    @cached_property
    def fresh(self) -> tuple[Subject, bool]:
        return self.subject.fresh(self.build)

    @cached_property
    def in_eval_mode(self) -> list[Side]:
        subject = self.subject.in_eval_mode()
        return self.sides if subject is self.subject else [Side(subject, side.inputs) for side in self.sides]

    def held_against(self, other: Subject, scene: Scene) -> Result:
        return Result.worst(
            fair_contrast(side, Side(other, side.inputs), scene, self.tolerance) for side in self.sides
        )


def self_disagreement(a: Side, b: Side, names: tuple[str, ...]) -> Result | None:
    """Where two runs differ, the named sides run again: they may not even agree with themselves."""
    if a.native.failure or b.native.failure or same_tree(a.native.outputs, b.native.outputs):
        return None
    for side, name in zip((a, b), names, strict=False):
        scene = Scene("repeat", "same-run", "the first run", "the second run", f"between two runs of {name}")
        if findings := Result.of(contrast(side, Side(side.subject, side.inputs)), scene).findings:
            return Result("inconclusive", f"{name} disagrees with itself", findings)
    return None


def fair_contrast(a: Side, b: Side, scene: Scene, tolerance: float | None) -> Result:
    """A model that disagrees with itself must not get the other model, or the operation, blamed."""
    return self_disagreement(a, b, (scene.a, scene.b)) or Result.of(contrast(a, b, tolerance), scene)
