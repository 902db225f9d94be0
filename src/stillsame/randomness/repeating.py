"""One seed gives one result. Where it does not, suspects are put right one by one until it does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby, zip_longest

from stillsame.core.capabilities.rng import CLOCK, Event, RngOrigin, RngPlan, RngSample, RngSite, RngStep
from stillsame.core.values import same_tree
from stillsame.randomness.runs import SEED, SeedRuns, generator_of

_WHEN = "between two runs with one seed"
_MOST_SUSPECTS = 8
# Two runs can agree by chance, as they do if a layer is dropped one time in ten.
_RUNS_TO_AGREE, _RUNS_FOR_RARE_EFFECT = 3, 24

Suspects = dict[RngOrigin, list[Event]]
"""With the events of a run in which each was seen."""

InNewProcess = Callable[[RngPlan, int], RngSample]
"""One run in a new process with this hash seed."""


def holds(seed_runs: SeedRuns, seed: int, a: RngSample, b: RngSample) -> bool:
    """Whether the runs repeat, if need be with what was found put right in `seed_runs.base`."""
    if not same_tree(a.result, b.result):
        _explain(seed_runs, seed, a, b, _RUNS_TO_AGREE)
    elif stray := _first_to_differ(a, b, frozenset()):
        _try_more_often(seed_runs, seed, b, stray)
    else:
        _try_another_time(seed_runs, seed, b)
        if b.compiled and not seed_runs.findings and not seed_runs.agrees(2, seed, watch=False):
            seed_runs.repeats = False
            message = "its compiled code gives two results for one seed; uncompiled, it gives one"
            fix = "Compile less of it to find the part, or set torch._inductor.config.fallback_random."
            seed_runs.report([], kind="unrepeatable", when=_WHEN, message=message, fix=fix)
    return seed_runs.repeats


def _try_more_often(seed_runs: SeedRuns, seed: int, sample: RngSample, stray: Event) -> None:
    for _ in range(_RUNS_FOR_RARE_EFFECT):
        if not same_tree(sample.result, (later := seed_runs.run(seed)).result):
            _explain(seed_runs, seed, sample, later, _RUNS_FOR_RARE_EFFECT)
            return
    seed_runs.notes.append(
        f"The seed does not reach {generator_of(stray)} in {stray.site.function} ({stray.site.source}), "
        f"but {_RUNS_FOR_RARE_EFFECT} more runs gave the same result."
    )


def _try_another_time(seed_runs: SeedRuns, seed: int, sample: RngSample) -> None:
    """A seed made of the clock's whole seconds looks like a constant to runs that follow at once."""
    clocks = frozenset(event.origin for event in sample.events if event.library == CLOCK)
    if clocks and any(event.act == "seed" for event in sample.events):
        earlier = seed_runs.run(seed, also=clocks)
        if not same_tree(sample.result, earlier.result) and (
            stray := _first_to_differ(sample, earlier, clocks)
        ):
            # Two runs at one time agree anyway, so the remedy is tried at both times.
            now, then = (seed_runs.run(seed, also=also | {stray.origin}) for also in (frozenset(), clocks))
            _blame(
                seed_runs, seed, {stray.origin: sample.events}, confirmed=same_tree(now.result, then.result)
            )
            seed_runs.base = replace(seed_runs.base, steered=seed_runs.base.steered | {stray.origin})


def _explain(seed_runs: SeedRuns, seed: int, a: RngSample, b: RngSample, runs: int) -> None:
    if lasting := [event for event in a.events if event.outlives and event.act == "draw"]:
        _blame_lasting_workers(seed_runs, seed, lasting[0])
        return
    if not _first_to_differ(a, b, frozenset()):  # the first run may have built what the others only use
        first, a, b = a, b, seed_runs.run(seed)
        settled = same_tree(a.result, b.result) and not _first_to_differ(a, b, frozenset())
        if settled and not seed_runs.model and seed_runs.agrees(runs, seed):
            _blame_first_call(seed_runs, seed, first, a)
            return
    suspects: Suspects = {}
    while len(suspects) < _MOST_SUSPECTS and (suspect := _next_suspect(a, b, frozenset(suspects))):
        suspects[suspect.origin] = b.events
        a, b = (seed_runs.run(seed, also=frozenset(suspects)) for _ in range(2))
        if same_tree(a.result, b.result) and seed_runs.agrees(runs, seed, also=frozenset(suspects)):
            _blame_those_needed(seed_runs, seed, suspects, runs)
            return
    steered = frozenset(suspects)
    if not seed_runs.base.rewind and seed_runs.agrees(runs, seed, also=steered, rewind=True):
        step = _first_step_to_differ(seed_runs, seed, steered)
        seed_runs.base = replace(seed_runs.base, rewind=True)
        _blame_those_needed(seed_runs, seed, suspects, runs, at_least_one=False)
        _blame_state(seed_runs, [step[0].site] if step else [], "each run", confirmed=True)
    else:
        _blame_step(seed_runs, seed, steered, runs)
        _blame(
            seed_runs, seed, {o: events for o, events in suspects.items() if o.act != "read"}, confirmed=False
        )
        seed_runs.repeats = False


def _in_step(a: RngSample, b: RngSample) -> Iterator[tuple[Event | None, Event | None]]:
    """Each process's events side by side, up to and including the first pair of unlike ones."""
    ours, theirs = (
        {
            worker: [e for e in events if e.act != "read"]
            for worker, events in groupby(s.events, lambda e: e.worker)
        }
        for s in (a, b)
    )
    for worker in sorted(ours.keys() | theirs.keys()):
        for x, y in zip_longest(ours.get(worker, ()), theirs.get(worker, ())):
            yield x, y
            if not _alike(x, y):
                break


def _alike(x: Event | None, y: Event | None) -> bool:
    return x is not None and y is not None and (x.origin, x.site) == (y.origin, y.site)


def _first_to_differ(a: RngSample, b: RngSample, known: frozenset[RngOrigin]) -> Event | None:
    pairs = ((x, y) for x, y in _in_step(a, b) if x and y and _alike(x, y))
    return next((y for x, y in pairs if x.state != y.state and y.origin not in known), None)


def _next_suspect(a: RngSample, b: RngSample, known: frozenset[RngOrigin]) -> Event | None:
    reads = [event for event in b.events if event.act == "read" and event.origin not in known]
    return _first_to_differ(a, b, known) or min(reads, key=lambda e: e.library == CLOCK, default=None)


def _blame_those_needed(
    seed_runs: SeedRuns, seed: int, suspects: Suspects, runs: int, *, at_least_one: bool = True
) -> None:
    needed = dict(suspects)
    for origin in suspects:
        if len(needed) > at_least_one and seed_runs.agrees(runs + 1, seed, also=frozenset(needed) - {origin}):
            del needed[origin]
    _blame(seed_runs, seed, needed, confirmed=True)
    seed_runs.base = replace(seed_runs.base, steered=seed_runs.base.steered.union(needed))


def _blame(seed_runs: SeedRuns, seed: int, suspects: Suspects, *, confirmed: bool) -> None:
    for origin, events in suspects.items():
        own = [event for event in events if event.origin == origin]
        message, fix, remedy = _explanation(own[0], events[: events.index(own[0])])
        if seed == 0:
            message, fix = f"if the seed is 0, {message}", f"Test for `seed is None`, as 0 is a seed. {fix}"
        proof = _proof(remedy, confirmed)
        sites = [event.site for event in own]
        seed_runs.report(
            sites, kind="ignores-seed", when=_WHEN, message=message, fix=fix, proof=proof, confirmed=confirmed
        )


def _proof(remedy: str, confirmed: bool) -> str:
    return f"with {remedy}, the runs {'agree' if confirmed else 'still differ'}"


def _explanation(event: Event, earlier: list[Event]) -> tuple[str, str, str]:
    """The cause, the fix, and the remedy that was tried."""
    function, generator = event.site.function, generator_of(event)
    if event.act == "read":
        return (
            f"the result depends on {_read(event)}, which {function} reads",
            "Take the value from a generator that is seeded, or keep it out of the result.",
            "that reading held still",
        )
    remedy = "that generator made to follow the seed"
    if event.act != "draw":
        reads = [e for e in earlier if e.act == "read" and e.site.function == function]
        if event.unseeded:
            how = "without a seed, and so from the system's entropy"
        else:
            how = f"from {_read(reads[-1])}" if reads else "from a value that changes from run to run"
        verb = "re-seeds" if event.shared else "starts"
        fix = (
            "Take this re-seeding out."
            if event.shared
            else "Draw from the global generator, or pass in the seed."
        )
        return f"{function} {verb} {generator} {how}", fix, remedy
    if event.shared and not event.worker:
        fix = f"Seed {event.library} as well, or leave out seed= to have Python, NumPy and torch seeded."
    elif event.worker:
        fix = "Seed it in worker_init_fn, from get_worker_info().seed."
    else:
        fix = "Draw from the global generator, or seed this one wherever you seed the others."
    return f"{function} draws from {generator}, which the seed does not reach", fix, remedy


def _read(event: Event) -> str:
    return "the clock" if event.library == CLOCK else "the system's entropy"


def _blame_lasting_workers(seed_runs: SeedRuns, seed: int, draw: Event) -> None:
    seed_runs.repeats, confirmed = False, seed_runs.agrees(2, seed, rewind=True, watch=False)
    seed_runs.report(
        [draw.site],
        kind="ignores-seed",
        when=_WHEN,
        message=f"{draw.site.function} draws in workers that outlive the run and miss the next seed",
        fix="Build the loader after seeding, or leave out persistent_workers.",
        proof="with new workers for each run, the runs agree" if confirmed else None,
        confirmed=confirmed,
    )


def _blame_first_call(seed_runs: SeedRuns, seed: int, first: RngSample, later: RngSample) -> None:
    sites = [event.site for x, y in _in_step(first, later) if not _alike(x, y) and (event := x or y)]
    again = seed_runs.run(seed, rewind=True, steps=not sites)
    if not sites and (step := _differing(again, seed_runs.run(seed, steps=True))):
        sites = [step[0].site]
    seed_runs.run(seed)  # later runs are to find it built
    _blame_state(seed_runs, sites[:1], "the first run", confirmed=same_tree(first.result, again.result))


def _blame_state(seed_runs: SeedRuns, sites: list[RngSite], which: str, *, confirmed: bool) -> None:
    seed_runs.report(
        sites,
        kind="drift",
        when=_WHEN,
        message=f"no generator is at fault: {which} leaves state behind that changes the next",
        fix="Build that state inside the function, or reset it in seed().",
        proof="with what the function can reach put back first, the runs agree" if confirmed else None,
        confirmed=confirmed,
    )


def _differing(a: RngSample, b: RngSample) -> tuple[RngStep, RngStep] | None:
    return next(((x, y) for x, y in zip(a.steps, b.steps, strict=False) if x.result != y.result), None)


def _first_step_to_differ(
    seed_runs: SeedRuns, seed: int, steered: frozenset[RngOrigin]
) -> tuple[RngStep, RngStep] | None:
    first = seed_runs.run(seed, also=steered, steps=True)
    tries = (_differing(first, seed_runs.run(seed, also=steered, steps=True)) for _ in range(_RUNS_TO_AGREE))
    return next(filter(None, tries), None)


def _blame_step(seed_runs: SeedRuns, seed: int, steered: frozenset[RngOrigin], runs: int) -> None:
    x, y = _first_step_to_differ(seed_runs, seed, steered) or (None, None)
    if x and y and x.operator and (x.site, x.operator, x.given) == (y.site, y.operator, y.given):
        confirmed = seed_runs.agrees(runs, seed, also=steered, deterministic=True)
        seed_runs.report(
            [x.site],
            kind="nondeterministic-kernel",
            when=_WHEN,
            message=f"no generator is at fault: the operator {x.operator} gives two results for one input",
            fix="Call torch.use_deterministic_algorithms(True), or use another operator.",
            proof=_proof("deterministic kernels on one thread", confirmed),
            confirmed=confirmed,
            operator=x.operator,
        )
        return
    place = f"; the values first differ in {x.site.function}" if x else ""
    seed_runs.report(
        [x.site] if x else [],
        kind="unrepeatable",
        when=_WHEN,
        message=f"no generator or operator that can be watched explains it{place}",
        fix="Look for another library's generator, threads, files, uninitialised memory or a global.",
    )


def judge_processes(seed_runs: SeedRuns, run: InNewProcess, processes: int) -> None:
    """One seed gives one result in every process, whatever order its sets of strings have."""
    take = RngPlan(SEED, steps=True)
    first = run(take, 1)
    for hash_seed in range(2, processes + 1):
        if not same_tree(first.result, (other := run(take, hash_seed)).result):
            break
    else:
        return
    sites = [step[0].site] if (step := _differing(first, other)) else []
    place = f"; the values first differ in {sites[0].function}" if sites else ""
    # Both must repeat: a result with few possible values could match once by chance.
    if all(same_tree(was.result, run(take, used).result) for was, used in ((first, 1), (other, hash_seed))):
        seed_runs.report(
            sites,
            kind="hash-order",
            when="between two processes with one seed",
            message=f"the result depends on how strings hash, as the order of a set does{place}",
            fix="Sort the set before using its order, and use zlib.crc32 or hashlib in place of hash().",
            proof=f"PYTHONHASHSEED=1 and {hash_seed} give two results; with one of them in both, they agree",
            confirmed=True,
        )
    else:
        seed_runs.report(
            sites,
            kind="unrepeatable",
            when="between two processes with one seed",
            message=f"each process gives a different result, even with one hash seed{place}",
            fix="Look for draws made on import or before seeding, the process id, and objects ordered by id.",
        )
