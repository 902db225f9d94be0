"""`compare`, `check` and `record` for a model on many ranks. Every rank calls them and gets one answer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from stillsame.api import arguments
from stillsame.api.guards import report_if_it_raises
from stillsame.backends.distributed import requests, share_of
from stillsame.backends.distributed.backward import DistributedForward
from stillsame.backends.distributed.joining import Joiner, as_the_reference, side_by_side
from stillsame.backends.distributed.protocol import RankRunner, Role
from stillsame.backends.distributed.runner import DistributedRunner, Guide
from stillsame.backends.distributed.team import Held, Team, together
from stillsame.checks import BATTERY, sharded
from stillsame.checks.context import CheckContext, Options, attempted
from stillsame.checks.gradients import same_gradients
from stillsame.checks.repeat import drift_in_comparison
from stillsame.checks.sharded.gradients import judged
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.result import Result, report_of
from stillsame.comparison.side import Side
from stillsame.core.capabilities import state_of
from stillsame.core.progress import announce
from stillsame.core.runner import Inputs, Runner
from stillsame.errors import UsageError
from stillsame.report import Report
from stillsame.traces.model import Trace
from stillsame.traces.sharded import EveryRank, as_the_weights, sharded_trace

T = TypeVar("T")

_ACROSS_RANKS = ("inputs", "replicas", "repeat", "state-dict", "checkpoint")
_ONE_PROCESS = Result("skipped", "it needs the whole model in one process; check it before it is distributed")


def compare(
    a: Runner,
    b: Runner,
    batches: list[Inputs],
    *,
    gradients: bool,
    tolerance: float | None,
    options: dict[str, object],
) -> Report | None:
    """None if neither is distributed. `options` are those that need one process."""
    shares = share_of(a), share_of(b)
    if (share := shares[0] or shares[1]) is None:
        return None
    if all(shares):
        raise UsageError("a and b are both distributed. Compare each with a single-process reference.")
    if given := [name for name, value in options.items() if value is not None and value is not False]:
        raise UsageError(f"{given[0]} does not work with a distributed model. Leave it out.")
    # Experiments are made on the second side, and the faults that are looked for are the distributed one's.
    reference, names = (b, ("b", "a")) if shares[0] else (a, ("a", "b"))

    def lead(team: Team, roles: list[Role]) -> Report:
        distributed = beside(reference, team, roles)
        parts = [
            _compared(Side(reference, batch), Side(distributed, batch), names, gradients, tolerance)
            for batch in _batches_of_all(team)
        ]
        checks = [name for name in ("repeat", "outputs", "gradients") if any(name in part for part in parts)]
        return report_of({name: Result.worst(p[name] for p in parts if name in p) for name in checks})

    report = led(share, "compare", batches, {requests.REFERENCE: reference}, lead)
    return _with_sides_swapped(report) if shares[0] else report


def beside(reference: Runner, team: Team, roles: list[Role]) -> DistributedForward:
    """The model of all the ranks, with its values joined into the shapes that the reference has."""
    return DistributedForward(team, roles, Joiner(_teams(roles), as_the_reference), Guide(reference))


def _compared(
    reference: Side, distributed: Side, names: tuple[str, str], gradients: bool, tolerance: float | None
) -> dict[str, Result]:
    announce("running both models")
    sides = dict(zip(names, (reference, distributed), strict=True))
    one_runs = any(side.native.failure is None for side in sides.values())
    for name, side in sides.items():
        arguments.require_fitting_inputs(side, name, known_to_fit=one_runs)
    outputs = sharded.same_outputs(
        reference, distributed, SideLabels("outputs", "two-models", *names), tolerance
    )
    results = {"outputs": outputs}
    if any(finding.check == "repeat" for finding in outputs.findings):
        results["repeat"] = Result("differs")
    for name, side in sides.items():
        if "repeat" not in results and (drifting := drift_in_comparison(side, name)).status != "skipped":
            results["repeat"] = drifting
    if gradients and outputs.findings:
        results["gradients"] = Result("inconclusive", "the outputs differ already")
    elif gradients:
        labels = SideLabels("gradients", "two-models", *names, "going backward", backward=True)
        backward = attempted(same_gradients, reference, distributed, labels, tolerance, judged)
        results["gradients"] = backward.as_requested()
    return results


def _with_sides_swapped(report: Report) -> Report:
    other = {"a": "b", "b": "a"}
    findings = [
        replace(f, evidence={other.get(k, k): v for k, v in f.evidence.items()}) for f in report.findings
    ]
    return replace(report, findings=findings)


def check(share: RankRunner, batches: list[Inputs], names: list[str], options: Options) -> Report:
    def lead(team: Team, roles: list[Role]) -> Report:
        runner = DistributedRunner(team, roles, Joiner([tuple(team.ranks)], side_by_side))
        sides = [Side(runner, batch) for batch in _batches_of_all(team)]
        if (failed := report_if_it_raises(sides, names)) is not None:
            return failed
        context = CheckContext(sides, replace(options, new_process=None))
        for number, name in enumerate(names):
            announce(name, number, len(names))
            context.record(
                name, attempted(_one_check, name, context) if name in _ACROSS_RANKS else _ONE_PROCESS
            )
        return report_of(context.results, state_of(runner).layer_types)

    functions = {"fresh": options.fresh, "save": options.save, "load": options.load}
    return led(share, "check", batches, functions, lead)


def _one_check(name: str, context: CheckContext) -> Result:
    saves = name == "state-dict" or (name == "checkpoint" and context.options.save is not None)
    if saves and attempted(BATTERY["replicas"], context).findings:
        return Result("inconclusive", "the replicas differ already, and a checkpoint keeps one of them")
    return BATTERY[name](context)


def record(share: RankRunner, batches: list[Inputs], *, full: bool) -> Trace:
    if full:
        raise UsageError("full=True keeps every weight whole, which would gather the model. Leave it out.")

    def lead(team: Team, roles: list[Role]) -> Trace:
        runner = EveryRank(team, roles, Joiner(_teams(roles), as_the_weights(roles[0].split_lengths)))
        # Rank 0's batches alone, so that a trace does not depend on the number of ranks.
        sides = [Side(runner, batch) for batch in batches]
        for side in sides:
            arguments.require_fitting_inputs(side, "The model")
        return sharded_trace(runner, sides)

    return led(share, "record", batches, {}, lead)


def led(
    share: RankRunner, call: str, batches: list[Inputs], held: Held, lead: Callable[[Team, list[Role]], T]
) -> T:
    """Rank 0 runs `lead` while the others serve it. All return its result."""

    def start(team: Team) -> T:
        team.each(requests.ask, requests.MODEL, "require_whole", requests.Own(requests.BATCHES))
        return lead(team, team.each(requests.ask, requests.MODEL, "role"))

    with share.connected() as mailbox, share.at_rest():
        return together(mailbox, {**held, requests.MODEL: share, requests.BATCHES: batches}, call, start)


def _teams(roles: list[Role]) -> list[tuple[int, ...]]:
    replicas = sorted({role.replica for role in roles})
    return [tuple(rank for rank, role in enumerate(roles) if role.replica == replica) for replica in replicas]


def _batches_of_all(team: Team) -> list[Inputs]:
    """Ranks may bring batches of their own. Each is then judged on all of them."""
    found: dict[object, Inputs] = {}
    for own in team.each(_named_batches):
        found.update({digest: batch for digest, batch in own.items() if digest not in found})
    return list(found.values())


def _named_batches(held: Held) -> dict[bytes, Inputs]:
    return {held[requests.MODEL].digest(batch): batch for batch in held[requests.BATCHES]}
