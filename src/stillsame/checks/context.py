"""What every check is given: the model, its inputs, and the work that checks share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.pipeline import compare_sides, compare_steady_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import Saveable, for_one_step, in_eval_mode, needs, with_seed
from stillsame.core.capabilities.decoding import Request
from stillsame.core.runner import Runner
from stillsame.errors import NotApplicable, NothingToCheck, StepFailed, refuses_inputs

NewProcess = Callable[[Path, dict[str, bool]], AbstractContextManager[Runner]]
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
    requested: frozenset[str] = frozenset()
    """The checks that were asked for, by name or by an option that serves them alone."""


@dataclass
class CheckContext:
    sides: list[Side]
    """The model on each batch."""
    options: Options = Options()
    parent: CheckContext | None = None
    """That of the user's own model, if this one is of another state of it, such as a trained one."""
    results: dict[str, Result] = field(default_factory=dict)
    _fresh: Runner | None = None
    _builds_anew: bool | None = None

    @property
    def runner(self) -> Runner:
        return self.sides[0].runner

    @property
    def tolerance(self) -> float | None:
        return self.options.tolerance

    def fresh(self) -> Runner:
        """What one checkpoint is loaded into."""
        runner = self._kept_fresh()
        # Building another takes no longer than copying this one, and half the memory. The user's may be slow.
        if self.options.fresh is None and (single := for_one_step(runner)) is not runner:
            self.forget_fresh()
            return single
        return runner

    def _kept_fresh(self) -> Runner:
        if self._fresh is None:
            # A scrambled copy keeps the caches of the model that it was made from, so each needs its own.
            maker = self.parent if self.parent is not None and self.parent.builds_anew else self
            build = self.options.fresh if maker.parent is None else None
            if self.parent is not None:
                self.parent.forget_fresh()
            self._fresh, self._builds_anew = needs(maker.runner, Saveable).fresh(build)
        return self._fresh

    @property
    def builds_anew(self) -> bool:
        """`fresh` is a new instance, not a scrambled copy."""
        if self._builds_anew is None:
            self._kept_fresh()
        return bool(self._builds_anew)

    def forget_fresh(self) -> None:
        """It holds a copy of the weights, which only the first few checks need."""
        self._fresh = None

    @cached_property
    def in_eval_mode(self) -> list[Side]:
        runner = in_eval_mode(self.runner)
        return self.sides if runner is self.runner else [Side(runner, side.inputs) for side in self.sides]

    def with_runner(self, runner: Runner) -> CheckContext:
        sides = [Side(runner, side.inputs) for side in self.sides]
        return CheckContext(sides, replace(self.options, new_process=None), self)

    def held_against(self, other: Runner, labels: SideLabels) -> Result:
        pairs = ((side, Side(other, side.inputs)) for side in self.sides)
        return Result.worst(compare_sides(a, b, labels, self.tolerance) for a, b in pairs)

    def record(self, name: str, result: Result) -> None:
        self.results[name] = result.as_requested() if name in self.options.requested else result

    def require_module(self) -> None:
        if not self.runner.info.is_module:
            raise NothingToCheck("a plain function cannot be saved or moved; pass the module itself")

    def steady_in_eval_mode(self) -> list[Side]:
        """For checks that change the inputs' shape, which changes random draws too."""
        for side in self.in_eval_mode:
            if side.native.failure:
                raise StepFailed(f"in eval mode the model raises {side.native.failure.error}")
        earlier = self.results["repeat"].findings if "repeat" in self.results else None
        first = self.in_eval_mode[0]
        if any(finding.kind != "drift" for finding in earlier or ()) or (
            earlier is None
            and compare_steady_sides(first, Side(with_seed(first.runner, 1), first.inputs)).findings
        ):
            raise NotApplicable("the model is random in eval mode, so no row has one right result")
        return self.in_eval_mode


def is_refusal(failure: StepFailed) -> bool:
    """Many sound models refuse inputs in training mode: one row for a batch norm, or no targets."""
    cause: BaseException | None = failure
    while isinstance(cause, StepFailed):
        cause = cause.__cause__
    return refuses_inputs(str(failure), cause)


def attempted(check: Callable[..., Result], *arguments: object) -> Result:
    """One check's trouble is its own: the others still run."""
    try:
        return check(*arguments)
    except NotApplicable as reason:
        return Result.skipped(reason)
    except StepFailed as failure:
        return Result("inconclusive", f"it could not be carried out: {failure}")
