"""Runs the checks on a model that is already loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from stillsame.api import arguments, sharded
from stillsame.api.guards import report_if_it_raises, reporting, unless_out_of_resources
from stillsame.backends.distributed import share_of
from stillsame.backends.registry import running
from stillsame.checks import BATTERY, OPT_IN, generation
from stillsame.checks.context import CheckContext, Options, attempted
from stillsame.checks.exports.variants import declared_axes
from stillsame.comparison.result import Result, all_skipped, report_of
from stillsame.comparison.side import Side
from stillsame.core.capabilities import Trainable, environment_of, notes_of, state_of
from stillsame.core.capabilities.decoding import Request
from stillsame.core.progress import announce
from stillsame.core.runner import Inputs, Runner
from stillsame.errors import Unsupported, UsageError
from stillsame.report import Report
from stillsame.wording import listing, suggestion

_LEFT_OUT = Result(
    "skipped", f"slow, like {listing(OPT_IN[1:])}; name them in checks= or --checks to run them"
)


@reporting("inputs")
def run_battery(
    model: object,
    batches: list[Inputs],
    reset: Callable[[Any], object] | None,
    checks: str | Iterable[str] | None,
    options: Options,
) -> Report:
    names = _selected(checks)
    _require_sound(options, reset)
    options = replace(options, requested=_requested(names if checks is not None else [], options))
    try:
        with running(model, "model", reset) as runner:
            return _run_checks(runner, model, batches, reset, names, options, by_default=checks is None)
    except Unsupported as lack:
        return all_skipped(names, lack)


def _run_checks(
    runner: Runner,
    model: object,
    batches: list[Inputs],
    reset: Callable[[Any], object] | None,
    names: list[str],
    options: Options,
    *,
    by_default: bool,
) -> Report:
    if (share := share_of(runner)) is not None:
        return sharded.check(share, batches, names, options)
    announce("running the model", 0, len(names))
    sides = [Side(runner, batch) for batch in batches]
    if (failed := report_if_it_raises(sides, names)) is not None:
        return failed
    declared_axes(sides[0], options.dynamic_axes)  # a mistake in them should not wait for the slow checks
    if isinstance(runner, Trainable) and (ready := runner.initialised(batches[0])) is not runner:
        sides = [Side(ready, batch) for batch in batches]
    decoding = options.generation or Request(model, batches[0], reset=reset)
    context = CheckContext(sides, replace(options, generation=decoding))
    for number, name in enumerate(names):
        announce(name, number, len(names))
        context.record(name, unless_out_of_resources(attempted, BATTERY[name], context))
    if by_default:
        context.results[OPT_IN[0]] = _LEFT_OUT
    report = report_of(context.results, state_of(runner).layer_types)
    notes = [*report.notes, *notes_of(runner, "the model")]
    return replace(report, notes=notes, environments={"the model": environment_of(runner)})


@reporting("generation")
def run_generation_alone(request: Request, checks: str | Iterable[str] | None) -> Report:
    """For a model that comes with a prompt and no inputs."""
    names = _selected(checks)
    if checks is not None and names != ["generation"]:
        others = listing(name for name in names if name != "generation")
        raise UsageError(f"a prompt is only enough for the generation check. For {others}, give inputs too.")
    announce("generation")
    result = generation.judged(request).as_requested()
    if checks is None:
        result.notes.append("Only generation was checked. The other checks need inputs as well as a prompt.")
    return report_of({"generation": result})


def _requested(named: list[str], options: Options) -> frozenset[str]:
    served = {"checkpoint": options.save, "batch": options.batch_axis, "generation": options.generation}
    return frozenset([*named, *(name for name, option in served.items() if option is not None)])


def _require_sound(options: Options, reset: object) -> None:
    arguments.require_functions(fresh=options.fresh, reset=reset, save=options.save, load=options.load)
    arguments.require_tolerance(options.tolerance)
    if (options.save is None) != (options.load is None):
        raise UsageError("save and load go together. Pass both save(model, path) and load(path), or neither.")
    if options.batch_axis is not None and not (
        isinstance(options.batch_axis, int) and options.batch_axis >= 0
    ):
        raise UsageError(f"batch_axis is {options.batch_axis!r}. Give the number of an axis, such as 0 or 1.")


def _selected(checks: str | Iterable[str] | None) -> list[str]:
    if checks is None:
        return [name for name in BATTERY if name not in OPT_IN]
    wanted = [name.strip() for name in checks.split(",")] if isinstance(checks, str) else list(checks)
    for name in wanted:
        if name not in BATTERY:
            raise UsageError(f"there is no check named {name!r}. {suggestion(name, BATTERY, limit=30)}")
    if not wanted:
        raise UsageError("checks is empty. Name at least one, or leave it out to run them all.")
    return [name for name in BATTERY if name in wanted]
