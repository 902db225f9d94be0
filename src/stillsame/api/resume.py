"""`stillsame.check_resume`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from stillsame.api.guards import reporting
from stillsame.backends.registry import require_torch_basics
from stillsame.comparison.result import report_of
from stillsame.errors import UsageError
from stillsame.report import AcceptRules, Report


@reporting("resume")
def check_resume(
    setup: Callable[[], dict[str, Any]],
    step: Callable[[Any], object],
    *,
    save: Callable[[Any, Path], object],
    load: Callable[[Any, Path], object],
    steps: int = 6,
    accept: str | Iterable[str] | None = None,
) -> Report:
    """Does training go on after a checkpoint as if it had never stopped?

    Args:
        setup: builds a dict of the model, the optimizer and all else, as a new process would.
        step: takes that dict through one training step, and returns the loss.
        save, load: your checkpoint code, each called with the dict and a path.
        steps: how many steps to run. The checkpoint is made after half of them.
        accept: findings that are intended, as "kind" or "kind:where-glob".
    """
    rules = AcceptRules(accept)
    for name, function in {"setup": setup, "step": step, "save": save, "load": load}.items():
        if not callable(function):
            raise UsageError(f"{name} is a {type(function).__name__}. Pass a function, and do not call it.")
    if not isinstance(steps, int) or steps < 2:
        raise UsageError(
            f"steps is {steps!r}. Give 2 or more, so that there is a step on each side of the save."
        )
    require_torch_basics()
    from stillsame.checks import resume  # it loads torch
    from stillsame.checks.resume.runs import Loop

    return rules.apply(report_of({"resume": resume.run(Loop(setup, step, save, load, steps))}))
