"""Set-up work that recurs on every call. It is counted, never timed."""

from __future__ import annotations

from collections import defaultdict

from stillsame.core.capabilities.rng import Event, RngOrigin, RngSite
from stillsame.randomness.runs import SEED, SeedRuns, generator_of, starts_of
from stillsame.wording import count

# The first calls may each build something; a compiler tries once more with a number made dynamic.
_LATER_CALLS, _COMPILING_CALLS = 3, 5


def judge(seed_runs: SeedRuns, mode: str, constants: set[RngSite]) -> None:
    """`constants` gathers, in eval mode, where a fixed constant is drawn. Training mode may do the same."""
    first = seed_runs.run(SEED)
    if any(event.act == "seed" for event in first.events):
        _reseeding(seed_runs, mode, constants)
    if first.compiled:
        _recompiling(seed_runs, mode)


def _reseeding(seed_runs: SeedRuns, mode: str, constants: set[RngSite]) -> None:
    calls = [starts_of(seed_runs.run(None)) for _ in range(_LATER_CALLS)]
    recurring: dict[RngOrigin, list[list[Event]]] = defaultdict(list)
    for starts in calls:
        for origin in (o for o in starts if o.act == "seed" and all(o in call for call in calls)):
            recurring[origin].append([start.event for start in starts[origin]])
    for origin, (events, *later) in recurring.items():
        event, site = events[0], events[0].site
        fixed = all([e.state for e in events] == [e.state for e in call] for call in later)
        leaks = any(start.leaks for start in calls[0][origin])
        if fixed and not leaks and not site.in_dropout and (mode == "eval" or site in constants):
            constants.add(site)
            seed_runs.notes.append(
                f"{site.function} ({site.source}) seeds a generator on every call, to draw a constant. "
                "A buffer would save that work."
            )
            continue
        seed_runs.report(
            [e.site for e in events],
            kind="reseeds-every-call",
            when=f"in cost, in {mode} mode",
            message=f"{site.function} seeds {generator_of(event)} anew on every call: "
            f"{count(sum(map(len, (events, *later))), 'time')} in {_LATER_CALLS} calls after the first",
            fix="Draw from the global generator, or build and seed this one once and keep it.",
            per_call=len(events),
        )


def _recompiling(seed_runs: SeedRuns, mode: str) -> None:
    calls = seed_runs.rng_watcher.compilations(_COMPILING_CALLS)
    if len(calls) < _COMPILING_CALLS or not calls[-1]:
        return
    site, reason = calls[-1][0]
    seed_runs.report(
        [site],
        kind="recompiles-every-call",
        when=f"in cost, in {mode} mode",
        message=f"{site.function} was compiled again on each of {len(calls)} calls with the same inputs"
        + (f", last because this no longer held: {reason}" if reason else ""),
        fix="Keep what changes in a tensor or outside the compiled code, and compile once.",
        per_call=len(calls[-1]),
    )
