"""What surrounds every public call: an orderly Ctrl-C, and a plain word when memory or disk runs out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from stillsame.backends.protocol import Unsupported
from stillsame.checks.results import Result, all_skipped, report_of
from stillsame.interrupts import orderly_interrupts
from stillsame.report import Report
from stillsame.shortage import Shortage, shortage_behind, stop_if_short

P = ParamSpec("P")
T = TypeVar("T")


def guarded(call: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(call)
    def guard(*args: P.args, **kwargs: P.kwargs) -> T:
        with orderly_interrupts():
            try:
                return call(*args, **kwargs)
            except Exception as error:
                stop_if_short(error)
                raise

    return guard


def reporting(check: str) -> Callable[[Callable[P, Report]], Callable[P, Report]]:
    """For a call that owes a report: a shortage leaves this check undecided, and an unfit torch skips it."""

    def decorate(call: Callable[P, Report]) -> Callable[P, Report]:
        safely = guarded(call)

        @functools.wraps(call)
        def guard(*args: P.args, **kwargs: P.kwargs) -> Report:
            try:
                return safely(*args, **kwargs)
            except Shortage as shortage:
                return report_of({check: Result("inconclusive", str(shortage))})
            except Unsupported as lack:
                return all_skipped([check], lack)

        return guard

    return decorate


def unless_short(check: Callable[..., Result], *arguments: object) -> Result:
    """One check's shortage is its own: the others may need less."""
    try:
        return check(*arguments)
    except Exception as error:
        if (shortage := shortage_behind(error)) is None:
            raise
        return Result("inconclusive", str(shortage))
