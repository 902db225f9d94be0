"""Another seed gives other numbers, and no draw copies another: not a later one, nor another worker's."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from stillsame.core.capabilities.rng import Event, Origin, Sample, Site
from stillsame.core.values import same_tree
from stillsame.errors import StepFailed
from stillsame.randomness.copies import copies_in
from stillsame.randomness.runs import OTHER_SEED, SEED, SeedRuns, generator_of
from stillsame.randomness.starts import Start, starts_of

_PRIVATE = "Seed only once, at the start of the program. Draw a fixed constant from a generator of its own."
_ONCE = "Draw from the global generator, or seed this one once, from the program's seed, and let it run on."


def is_plain(sample: Sample) -> bool:
    """It only draws from the global generators."""
    return all(event.shared and event.act == "draw" for event in sample.events)


def judge(lab: SeedRuns, one: Sample, other: Sample) -> None:
    runs = _Runs(lab, one, other)
    blamed: set[tuple[str, str]] = set()
    for origin, starts in runs.starts.items():
        if origin in lab.base.steered or (origin.function, origin.file) in blamed:
            continue
        if any(rule(runs, starts) for rule in (_leak, _workers, _frozen, _restarted)):
            blamed.add((origin.function, origin.file))
            runs.steered |= {origin}
        elif runs.constant(starts) and (draws := _draws(starts)):
            lab.notes.append(
                f"{draws[0].site.function} ({draws[0].site.source}) draws the same numbers under every seed. "
                "That is taken for a constant."
            )
    if lab.model and not one.events and not runs.ignores_seed and same_tree(*(s.result for s in runs.calls)):
        lab.report(
            [],
            kind="repeated-draws",
            when="from call to call",
            message="the seed decides the result, but each call gives the same one",
            fix="Look for a generator that is seeded anew on every call.",
        )
    if runs.ignores_seed and not lab.findings and not lab.notes and any(e.act == "draw" for e in one.events):
        lab.notes.append("It draws random numbers, but two seeds gave the same result.")


@dataclass
class _Runs:
    lab: SeedRuns
    one: Sample
    other: Sample
    steered: frozenset[Origin] = frozenset()
    """What has been blamed so far."""

    @cached_property
    def starts(self) -> dict[Origin, list[Start]]:
        return starts_of(self.one)

    @cached_property
    def ignores_seed(self) -> bool:
        return same_tree(self.one.result, self.other.result)

    @cached_property
    def calls(self) -> tuple[Sample, Sample]:
        return self.lab.two_calls(SEED)

    @cached_property
    def in_eval_mode(self) -> set[Site] | None:
        try:
            return {event.site for event in self.lab.run(SEED, eval_mode=True).events}
        except StepFailed:
            return None

    def constant(self, starts: list[Start]) -> bool:
        origin = starts[0].event.origin
        theirs = {event.state for event in self.other.events if event.origin == origin}
        return any(start.event.state in theirs for start in starts)

    def recurs(self, starts: list[Start]) -> bool:
        """A layer's next call draws the same numbers. A whole program may well start by seeding."""
        in_layer = self.lab.model or any(start.event.site.layer_type for start in starts)
        if is_plain(self.one) or not in_layer:
            return False
        first, second = (
            {draw.state for draw in _draws(starts_of(s).get(starts[0].event.origin, []))} for s in self.calls
        )
        return bool(first & second)

    def is_noise(self, draws: list[Event]) -> bool:
        """A constant that is part of a model is drawn in eval mode too."""
        in_layers = [draw.site for draw in draws if draw.site.layer_type]
        return any(
            site.in_dropout or (self.in_eval_mode is not None and site not in self.in_eval_mode)
            for site in in_layers
        )

    def fewer_copies(self, starts: list[Start]) -> bool:
        """The result holds copies, which go once these draws have streams of their own."""
        if not (copies := copies_in(self.one.result)):
            return False
        return 2 * copies_in(self.lab.run(SEED, also=self.remedy(starts)).result) <= copies

    def remedy(self, starts: list[Start]) -> frozenset[Origin]:
        """A function that seeds one library's generator often seeds the others too."""
        event = starts[0].event
        alike = (
            o
            for o in self.starts
            if (o.act, o.function, o.file) == (event.act, event.site.function, event.site.file)
        )
        return self.steered.union(alike)

    def results_vary(self, starts: list[Start]) -> bool:
        """With the remedy, by seed and from call to call."""
        first, second = self.lab.two_calls(SEED, self.remedy(starts))
        third = self.lab.run(OTHER_SEED, also=self.remedy(starts))
        return not (same_tree(first.result, second.result) or same_tree(first.result, third.result))

    def report(
        self, starts: list[Start], confirmed: bool, *, kind: str, when: str, message: str, fix: str
    ) -> None:
        outcome = "the draws no longer repeat" if confirmed else "the result did not show the difference"
        self.lab.report(
            [start.event.site for start in starts],
            kind=kind,
            when=when,
            message=f"{starts[0].event.site.function} {message}",
            fix=fix,
            proof=f"with a new stream there that follows the seed, {outcome}",
            confirmed=confirmed,
        )


def _draws(starts: Iterable[Start]) -> list[Event]:
    return [draw for start in starts for draw in start.draws]


def _leak(runs: _Runs, starts: list[Start]) -> bool:
    """A global generator is set to a state that it had before, and the program goes on from there."""
    event, leaking = starts[0].event, [start for start in starts if start.leaks]
    used = any(e.act == "draw" and e.shared and e.library == event.library for e in runs.one.events)
    if not leaking or not used:
        return False
    # A later seed that follows the user's ends the harm, as when only the first weights are fixed.
    ends = [
        [s]
        for group in runs.starts.values()
        for s in group
        if s.last and s.event.generator == event.generator
    ]
    if runs.constant(leaking) and any(map(runs.constant, ends)):
        how, when = "a constant, so every later draw ignores the seed", "from what the seed promises"
    elif runs.recurs(leaking):
        how, when = "the same state on every call, so later draws repeat", "from call to call"
    else:
        return False
    verb = "re-seeds" if event.act == "seed" else "resets"
    message = f"{verb} {generator_of(event)} {'with' if event.act == 'seed' else 'to'} {how}"
    if event.site.caller and not event.site.layer_type:  # a helper that seeds is rarely itself to blame
        message += f"; it is called by {event.site.caller}"
    fix = (
        _PRIVATE
        if event.act == "seed"
        else "Let the state run on; put it back only round a replay or a constant."
    )
    if event.worker:
        fix = "In a worker, seed with torch.initial_seed() % 2**32."
    runs.report(
        leaking, runs.results_vary(leaking), kind="global-reseeded", when=when, message=message, fix=fix
    )
    return True


def _copied_by_workers(starts: list[Start]) -> list[Event]:
    workers: dict[int, set[int]] = defaultdict(set)
    for draw in _draws(starts):
        workers[draw.state].add(draw.worker)
    return [draw for draw in _draws(starts) if len(workers[draw.state] - {0}) > 1]


def _workers(runs: _Runs, starts: list[Start]) -> bool:
    if not (copied := _copied_by_workers(starts)):
        return False
    event, site = starts[0].event, copied[0].site
    # Two ways to share numbers on purpose: a seed for each item, and one order that the workers split.
    seeds = Counter(start.event.worker for start in starts if start.event.act != "draw")
    per_item = max(seeds.values(), default=0) > 1
    split = site.iterator is not None and (copied[0].picks or site.iterator == site.function)
    if (per_item or split) and not runs.fewer_copies(starts):
        return False
    after = runs.lab.run(SEED, also=runs.remedy(starts))
    confirmed = not _copied_by_workers(starts_of(after).get(event.origin, []))
    if event.act == "draw":
        message = (
            f"draws the same numbers in several workers: each starts with a copy of {generator_of(event)}"
        )
    else:
        message = (
            f"gives {generator_of(event)} the same seed in several workers, so they draw the same numbers"
        )
    fix = "Seed it anew in each worker: for a DataLoader, in worker_init_fn from get_worker_info().seed."
    runs.report(
        starts, confirmed, kind="workers-copy-draws", when="between workers", message=message, fix=fix
    )
    return True


def _frozen(runs: _Runs, starts: list[Start]) -> bool:
    """Numbers that never change, where they are evidently not meant as a constant."""
    event, draws = starts[0].event, _draws(starts)
    if draws and runs.constant(starts):
        sampling = any(draw.picks and not (draw.site.layer_type or runs.lab.model) for draw in draws)
        unmeant = sampling or draws[0].unseeded or (event.shared and event.act == "draw")
        if not ((runs.ignores_seed and unmeant) or runs.is_noise(draws)):
            return False
        seed = "was never seeded, and so has a constant seed" if draws[0].unseeded else "has a constant seed"
        message = f"draws the same numbers under every seed: {generator_of(draws[0])} {seed}"
        kind, when = "constant-seed", "from what the seed promises"
    elif draws and runs.recurs(starts) and runs.is_noise(draws):
        message = f"draws the same numbers on every call: {generator_of(draws[0])} starts from the same state"
        kind, when = "repeated-draws", "from call to call"
    else:
        return False
    runs.report(starts, runs.results_vary(starts), kind=kind, when=when, message=message, fix=_ONCE)
    return True


def _restarted(runs: _Runs, starts: list[Start]) -> bool:
    """Within one run, a stream starts over, or two generators hold the same one."""
    event, draws = starts[0].event, _draws(starts)
    earlier = [e for e in runs.one.events if e.act == "draw"] if event.act == "restore" else draws
    counts = Counter((draw.worker, draw.state) for draw in earlier)
    if not (copied := [draw for draw in draws if counts[draw.worker, draw.state] > 1]):
        return False
    if any(draw.site.layer_type for draw in copied) and not any(start.leaks for start in starts):
        # One layer may replay a mask over time steps on purpose; two generators in step are an accident.
        twins = event.act == "draw" and len({draw.generator for draw in copied}) > 1
        if not (runs.is_noise(copied) and (twins or runs.fewer_copies(starts))):
            return False
    elif not runs.fewer_copies(starts):
        return False
    after = _draws(starts_of(runs.lab.run(SEED, also=runs.remedy(starts))).get(event.origin, []))
    confirmed = len({(draw.worker, draw.state) for draw in after}) == len(after)
    message = f"draws the same numbers more than once: {generator_of(copied[0])} starts again from one state"
    fix = "Give each use a seed of its own, as a sampler's set_epoch does, or seed once and let it run on."
    runs.report(
        starts, confirmed, kind="repeated-draws", when="between draws of one run", message=message, fix=fix
    )
    return True
