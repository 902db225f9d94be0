"""`stillsame.reproducible`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable

from stillsame import randomness
from stillsame.api import arguments
from stillsame.api.guards import reporting
from stillsame.comparison.result import Result, report_of
from stillsame.errors import StepFailed, UsageError
from stillsame.randomness.repeating import InNewProcess, judge_processes
from stillsame.randomness.runs import SeedRuns
from stillsame.report import AcceptRules, Report


@reporting("seeding")
def reproducible(
    fn: Callable[[], object],
    *,
    seed: Callable[[int], object] | None = None,
    processes: int = 0,
    accept: str | Iterable[str] | None = None,
) -> Report:
    """Does this function's randomness obey the seed?

    Args:
        fn: takes no arguments, and returns what should repeat. It is called several times.
        seed: how you seed, given an integer. By default Python, NumPy and torch are seeded.
        processes: also run it in this many new processes, each with another hash seed.
        accept: findings that are intended, as "kind" or "kind:where-glob".
    """
    rules = AcceptRules(accept)
    _require_sound(fn, seed, processes)
    from stillsame.backends.torch.rng.functions import PickledFunction, of_function

    pickled = PickledFunction.of(fn, seed) if processes else None
    with of_function(fn, seed) as rng_watcher:
        try:
            seed_runs = randomness.of_function(rng_watcher)
        except StepFailed as failure:
            raise UsageError(
                f"fn() raised {failure}. It must run, and more than once."
            ) from failure.__cause__
    elsewhere = _in_new_processes(seed_runs, pickled.run if pickled else None, processes)
    return rules.apply(report_of({"seeding": seed_runs.result(), "processes": elsewhere}))


def _in_new_processes(here: SeedRuns, run: InNewProcess | None, processes: int) -> Result:
    if run is None:
        return Result("skipped", "slow; pass processes=2 or more to try other hash seeds")
    if not here.repeats or here.base.steered:
        return Result("inconclusive", "it does not repeat within one process")
    seed_runs = SeedRuns(here.rng_watcher, model=False, check="processes", undecided=here.undecided)
    try:
        judge_processes(seed_runs, run, processes)
    except StepFailed as failure:
        return Result("inconclusive", f"it could not be carried out: {failure}")
    return seed_runs.result()


def _require_sound(fn: object, seed: object, processes: object) -> None:
    if not callable(fn) or hasattr(fn, "state_dict"):
        raise UsageError(
            f"fn is a {type(fn).__name__}. Pass a function with no arguments, as in lambda: model(x)."
        )
    if isinstance(seed, int):
        raise UsageError(
            f"seed is the number {seed}. Pass the function that you seed with, such as torch.manual_seed, "
            "or leave it out; the numbers are chosen for you."
        )
    arguments.require_functions(seed=seed)
    if type(processes) is not int or processes < 0 or processes == 1:
        raise UsageError(f"processes is {processes!r}. Give 2 or more to compare them, or leave it out.")
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):  # a function written in C may have none
        return
    try:
        signature.bind()
    except TypeError as error:
        raise UsageError(f"fn needs arguments ({error}). Wrap it, as in lambda: fn(x).") from None
