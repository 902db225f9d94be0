"""`stillsame.unchanged`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ContextDecorator, suppress
from typing import Any

from stillsame.api import arguments
from stillsame.api.guards import guarded, reporting
from stillsame.backends.registry import runner_for
from stillsame.checks.unchanged import ModelBefore
from stillsame.errors import Unsupported
from stillsame.report import AcceptRules, Report


class Guard(ContextDecorator):
    report: Report | None = None
    """Of the latest block. None while it runs, and if it raised."""

    def __init__(self, model: object, look: Callable[[object], ModelBefore], rules: AcceptRules) -> None:
        self._model, self._look, self._rules = model, look, rules
        self._entered: list[ModelBefore | Unsupported] = []

    def __enter__(self) -> Guard:
        self.report = None
        try:
            self._entered.append(self._look(self._model))
        except Unsupported as lack:
            self._entered.append(lack)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        before = self._entered.pop()
        if kind is None:
            self.report = self._rules.apply(_report_since(self._model, before, self._rules))
            self.report.assert_same()


@reporting("outputs")
def _report_since(model: object, before: ModelBefore | Unsupported, accept: AcceptRules) -> Report:
    """`model` is for the decorator, which verifies that it is put back."""
    if isinstance(before, Unsupported):
        raise before
    return before.held_against_now(accept)


def unchanged(
    model: object,
    inputs: object,
    *,
    batches: Iterable[object] | None = None,
    optimizer: object = None,
    reset: Callable[[Any], object] | None = None,
    accept: str | Iterable[str] | None = None,
    tolerance: float | None = None,
) -> Guard:
    """Did this code harm my model? A context manager and decorator that raises `Changed` if it did.

    Args:
        inputs: a tuple of positional arguments, a mapping of keyword arguments, or the one argument.
        batches: more inputs to judge.
        optimizer: watched as well: its settings, its state and the parameters that it holds.
        reset: called with the model before each run, for models that carry state on purpose.
        accept: findings that are intended, as "kind" or "kind:where-glob".
        tolerance: the relative gap to allow in the outputs.
    """
    rules, given = AcceptRules(accept), arguments.all_batches(inputs, batches)
    arguments.require_functions(reset=reset)
    arguments.require_tolerance(tolerance)
    with suppress(Unsupported):  # the block's report says so
        runner_for(model, "model", reset)

    @guarded
    def look(model: object) -> ModelBefore:
        before = ModelBefore(lambda: runner_for(model, "model", reset), given, optimizer, tolerance)
        for side in before.sides:
            arguments.require_fitting_inputs(side, "the model")
        return before

    return Guard(model, look, rules)
