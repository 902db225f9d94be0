"""What surrounds every public call: a lock, an orderly Ctrl-C, and a check that the model is as it was."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from stillsame.api import arguments
from stillsame.backends.fingerprints import Reading, differences, fingerprints
from stillsame.checks.inputs import on_one_batch
from stillsame.comparison.result import Result, all_skipped, report_of
from stillsame.comparison.side import Side
from stillsame.core.interrupts import orderly_interrupts
from stillsame.core.lock import one_call_at_a_time
from stillsame.errors import OutOfResources, Unsupported, out_of_resources, raise_if_out_of_resources
from stillsame.report import Report
from stillsame.wording import listing

P = ParamSpec("P")
T = TypeVar("T")

# The parameters under which a guarded function takes the user's models.
_MODELS = ("model", "a", "b")
# Checks load into a model and train it, and take long enough to read every weight twice.
_WRITES_WEIGHTS = "checks"


class ModelNotRestored(RuntimeError):
    """A call has left the user's model changed."""


def guarded(call: Callable[P, T]) -> Callable[P, T]:
    signature = inspect.signature(call)

    @functools.wraps(call)
    def guard(*args: P.args, **kwargs: P.kwargs) -> T:
        given = {**dict(zip(signature.parameters, args, strict=False)), **kwargs}
        models = {name: given[name] for name in _MODELS if name in given}
        with orderly_interrupts(), one_call_at_a_time():
            try:
                return _verified(functools.partial(call, *args, **kwargs), models, _WRITES_WEIGHTS in given)
            except ModelNotRestored:
                raise
            except Exception as error:
                raise_if_out_of_resources(error)
                raise

    return guard


def _verified(call: Callable[[], T], models: dict[str, object], whole: bool) -> T:
    """No `with` statement, whose exit Ctrl-C would have to wait for."""
    before = {name: fingerprints(model, whole=whole) for name, model in models.items()}

    def verify() -> None:
        for name, model in models.items():
            _require_as_before(name, before[name], functools.partial(fingerprints, model, whole=whole))

    try:
        result = call()
    except Exception as error:
        out_of_resources(error)  # frees what filled the memory, if that is the error
        verify()
        raise
    verify()
    return result


def _require_as_before(name: str, before: Reading, read: Callable[[], Reading]) -> None:
    after = read()
    if not (changed := differences(before, after)):
        return
    unsteady = set(differences(after, read()))  # reading alone changes these, as a state-dict hook may
    aspects: dict[str, list[str]] = {}
    for path, aspect in (key for key in changed if key not in unsteady):
        aspects.setdefault(path or "the top module", []).append(aspect)
    if aspects:
        places = listing((f"{path} ({', '.join(found)})" for path, found in aspects.items()), limit=8)
        raise ModelNotRestored(
            f"stillsame could not put {'the model' if name == 'model' else 'model ' + name} back as it was. "
            f"Changed: {places}. Load it again before you use it. Unless another thread was using it, "
            "or it keeps this state in a closure, a global or native code, please report this as a bug."
        )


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
