"""`stillsame.check`."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from typing import Any

from stillsame.api import arguments
from stillsame.backends import subject_for
from stillsame.backends.protocol import NotApplicable, StepFailed
from stillsame.causes.scene import Scene
from stillsame.checks import BATTERY
from stillsame.checks.results import Result, report_of
from stillsame.checks.trial import Trial
from stillsame.errors import UsageError
from stillsame.judge.contrast import contrast
from stillsame.judge.side import Side
from stillsame.progress import announce
from stillsame.report import AcceptRules, Report
from stillsame.wording import listing


def check(
    model: object,
    inputs: object,
    *,
    batches: Iterable[object] | None = None,
    fresh: Callable[[], object] | None = None,
    reset: Callable[[Any], object] | None = None,
    checks: str | Iterable[str] | None = None,
    accept: str | Iterable[str] | None = None,
    tolerance: float | None = None,
) -> Report:
    """Does this model survive everything that should leave it alone?

    Args:
        inputs: a tuple of positional arguments, a mapping of keyword arguments, or the one argument.
        batches: more inputs to judge.
        fresh: builds a new, untrained instance, as the program that loads the checkpoint would.
        reset: called with the model before each run, for models that carry state on purpose.
        checks: the names of the checks to run; all of them by default.
        accept: findings that are intended, as "kind" or "kind:where-glob".
        tolerance: the relative gap to allow after a round trip that is lossy on purpose.
    """
    rules, names = AcceptRules(accept), _selected(checks)
    arguments.require_functions(fresh=fresh, reset=reset)
    arguments.require_tolerance(tolerance)
    subject = subject_for(model, "model", reset)
    announce("running the model", 0, len(names))
    sides = [Side(subject, batch) for batch in arguments.all_batches(inputs, batches)]
    for side in sides:
        arguments.require_fitting_inputs(side, "the model")
        if side.native.failure:
            raises = Result.of(contrast(side, side), Scene("inputs", "two-models", "the model", "the model"))
            blocked = Result("inconclusive", "the model does not run on these inputs")
            return rules.apply(report_of({"inputs": raises, **dict.fromkeys(names, blocked)}))
    if (ready := subject.initialised(sides[0].inputs)) is not subject:
        sides = [Side(ready, side.inputs) for side in sides]
    trial = Trial(sides, fresh, tolerance)
    results = {}
    for number, name in enumerate(names):
        announce(name, number, len(names))
        try:
            results[name] = BATTERY[name](trial)
        except NotApplicable as reason:
            results[name] = Result("skipped", str(reason))
        except StepFailed as failure:
            results[name] = Result("inconclusive", f"it could not be carried out: {failure}")
    return rules.apply(report_of(results))


def _selected(checks: str | Iterable[str] | None) -> list[str]:
    if checks is None:
        return list(BATTERY)
    wanted = [name.strip() for name in checks.split(",")] if isinstance(checks, str) else list(checks)
    for name in wanted:
        if name not in BATTERY:
            close = difflib.get_close_matches(str(name), BATTERY, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Choose from {listing(BATTERY, limit=30)}."
            raise UsageError(f"there is no check named {name!r}. {hint}")
    if not wanted:
        raise UsageError("checks is empty. Name at least one, or leave it out to run them all.")
    return [name for name in BATTERY if name in wanted]
