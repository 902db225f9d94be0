"""What every check is given: the model, its inputs, and the work that checks share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stillsame.backends.decoding import Request
from stillsame.backends.protocol import NotApplicable, StepFailed, Subject
from stillsame.backends.shared_work import sharing
from stillsame.causes.scene import Scene
from stillsame.checks.results import Result
from stillsame.judge.contrast import agree_in_float64, contrast
from stillsame.judge.fault import Fault
from stillsame.judge.side import Side
from stillsame.trace.values import same_tree

NewProcess = Callable[[Path, dict[str, bool]], AbstractContextManager[Subject]]
"""Loads a state dict into a new instance in another process, and gives it these modes."""


@dataclass(frozen=True)
class Options:
    fresh: Callable[[], object] | None = None
    save: Callable[[Any, Path], object] | None = None
    load: Callable[[Path], object] | None = None
    new_process: NewProcess | None = None
    batch_axis: int | None = None
    dynamic_axes: Mapping[Any, Sequence[int]] | None = None
    tolerance: float | None = None
    generation: Request | None = None


@dataclass
class Trial:
    sides: list[Side]
    """The model on each batch."""
    options: Options = Options()
    parent: Trial | None = None
    """The trial of the user's own model, if this one is of a stand-in."""
    results: dict[str, Result] = field(default_factory=dict)
    _fresh: Subject | None = None
    _builds_anew: bool | None = None

    @property
    def subject(self) -> Subject:
        return self.sides[0].subject

    @property
    def tolerance(self) -> float | None:
        return self.options.tolerance

    @property
    def fresh(self) -> Subject:
        """What checkpoints are loaded into."""
        if self._fresh is None:
            # A scrambled copy keeps the caches of the model that it was made from, so each needs its own.
            maker = self.parent if self.parent is not None and self.parent.builds_anew else self
            maker.forget_fresh()
            build = self.options.fresh if maker.parent is None else None
            self._fresh, self._builds_anew = maker.subject.fresh(build)
        return self._fresh

    @property
    def builds_anew(self) -> bool:
        """`fresh` is a new instance, not a scrambled copy."""
        if self._builds_anew is None:
            _ = self.fresh
        return bool(self._builds_anew)

    def forget_fresh(self) -> None:
        """It holds a copy of the weights, which only the first few checks need."""
        self._fresh = None

    @cached_property
    def in_eval_mode(self) -> list[Side]:
        subject = self.subject.in_eval_mode()
        return self.sides if subject is self.subject else [Side(subject, side.inputs) for side in self.sides]

    def of_stand_in(self, subject: Subject) -> Trial:
        sides = [Side(subject, side.inputs) for side in self.sides]
        return Trial(sides, replace(self.options, new_process=None), self)

    def held_against(self, other: Subject, scene: Scene) -> Result:
        pairs = ((side, Side(other, side.inputs)) for side in self.sides)
        return Result.worst(fair_contrast(a, b, scene, self.tolerance) for a, b in pairs)

    def require_module(self) -> None:
        if not self.subject.is_module:
            raise NotApplicable("a plain function cannot be saved or moved; pass the module itself")

    def steady_in_eval_mode(self) -> list[Side]:
        """For checks that change the inputs' shape, which changes random draws too."""
        for side in self.in_eval_mode:
            if side.native.failure:
                raise StepFailed(f"in eval mode the model raises {side.native.failure.error}")
        earlier = self.results["repeat"].findings if "repeat" in self.results else None
        first = self.in_eval_mode[0]
        if any(finding.kind != "drift" for finding in earlier or ()) or (
            earlier is None and contrast(first, Side(first.subject.with_seed(1), first.inputs)).faults
        ):
            raise NotApplicable("the model is random in eval mode, so no row has one right result")
        return self.in_eval_mode


def attempted(check: Callable[..., Result], *arguments: object) -> Result:
    """One check's trouble is its own: the others still run."""
    try:
        return check(*arguments)
    except NotApplicable as reason:
        return Result.skipped(reason)
    except StepFailed as failure:
        return Result("inconclusive", f"it could not be carried out: {failure}")


def _results_differ(a: Side, b: Side) -> bool:
    return not (a.native.failure or b.native.failure or same_tree(a.native.outputs, b.native.outputs))


def self_disagreement(a: Side, b: Side, names: tuple[str, ...]) -> Result | None:
    """Where two runs differ, the named sides run again: they may not even agree with themselves."""
    if not _results_differ(a, b):
        return None
    for side, name in zip((a, b), names, strict=False):
        again = Side(side.subject, side.inputs)
        if not again.native.failure and not _results_differ(side, again):
            continue
        scene = Scene("repeat", "same-run", "the first run", "the second run", f"between two runs of {name}")
        if findings := Result.of(contrast(side, again), scene).findings:
            return Result("inconclusive", f"{name} disagrees with itself", findings)
    return None


def fair_contrast(a: Side, b: Side, scene: Scene, tolerance: float | None) -> Result:
    """A model that disagrees with itself must not get the other model, or the operation, blamed."""
    with sharing():
        # Two that agree in float64, and natively to plain rounding, have shown that they are steady.
        steady = tolerance is None and _results_differ(a, b) and agree_in_float64(a, b)
        if not steady and (own := self_disagreement(a, b, (scene.a, scene.b))):
            return own
        outcome = contrast(a, b, tolerance, ports=scene.relation == "two-models")
    doubtful = outcome.status != "rounding" or outcome.notes
    if steady and doubtful and (own := self_disagreement(a, b, (scene.a, scene.b))):
        return own
    for fault in outcome.faults if scene.relation != "two-models" else ():
        fault.cache = _is_cache(fault, b)
    return Result.of(outcome, scene)


def _is_cache(fault: Fault, side: Side) -> bool:
    """The attribute at fault is one that the model fills in by itself as it runs."""
    if not fault.slots or fault.slots[0].slot.saved or side.native.failure or not side.native.changed_state:
        return False
    before = fault.slots[0].b
    after = side.subject.after_calls(side.inputs, 1).census().slots.get(fault.slots[0].slot.path)
    if after is None or not after.holds_tensors:
        return False
    return before is None or not same_tree(before.read(None), after.read(None))
