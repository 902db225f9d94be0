"""What surrounds every public call: an orderly Ctrl-C, a first run, and a plain word when memory runs out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from stillsame.api import arguments
from stillsame.checks.inputs import on_one_batch
from stillsame.comparison.result import Result, all_skipped, report_of
from stillsame.comparison.side import Side
from stillsame.core.interrupts import orderly_interrupts
from stillsame.errors import OutOfResources, Unsupported, out_of_resources, raise_if_out_of_resources
from stillsame.report import Report

P = ParamSpec("P")
T = TypeVar("T")


def guarded(call: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(call)
    def guard(*args: P.args, **kwargs: P.kwargs) -> T:
        with orderly_interrupts():
            try:
                return call(*args, **kwargs)
            except Exception as error:
                raise_if_out_of_resources(error)
                raise

    return guard


def reporting(check: str) -> Callable[[Callable[P, Report]], Callable[P, Report]]:
    """For a call that owes a report: running out of memory or disk is undecided, and an unfit torch skips."""

    def decorate(call: Callable[P, Report]) -> Callable[P, Report]:
        safely = guarded(call)

        @functools.wraps(call)
        def guard(*args: P.args, **kwargs: P.kwargs) -> Report:
            try:
                return safely(*args, **kwargs)
            except OutOfResources as lack:
                return report_of({check: Result("inconclusive", str(lack))})
            except Unsupported as lack:
                return all_skipped([check], lack)

        return guard

    return decorate


def unless_out_of_resources(check: Callable[..., Result], *arguments: object) -> Result:
    """One check may run out of memory or disk where the others need less."""
    try:
        return check(*arguments)
    except Exception as error:
        if (lack := out_of_resources(error)) is None:
            raise
        return Result("inconclusive", str(lack))


def report_if_it_raises(sides: list[Side], names: list[str]) -> Report | None:
    """None if the model runs on every batch. Otherwise only `inputs` has anything to say."""
    for side in sides:
        arguments.require_fitting_inputs(side, "the model")
        if side.native.failure:
            blocked = Result("inconclusive", "the model does not run on these inputs")
            return report_of({"inputs": on_one_batch(side), **{n: blocked for n in names if n != "inputs"}})
    return None
