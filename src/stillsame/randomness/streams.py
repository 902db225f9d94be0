"""Another seed gives other numbers, and no draw copies another: not a later one, nor another worker's."""

from __future__ import annotations

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from stillsame.core.capabilities.rng import Event, RngOrigin, RngSample, RngSite
from stillsame.core.values import Array, Tree, same_tree
from stillsame.errors import StepFailed
from stillsame.randomness.runs import OTHER_SEED, SEED, SeedRuns, StreamStart, generator_of, starts_of

_PRIVATE = "Seed only once, at the start of the program. Draw a fixed constant from a generator of its own."
_ONCE = "Draw from the global generator, or seed this one once, from the program's seed, and let it run on."

_STEP = re.compile(r"(?=[.\[])")
_MOST_ROWS = 1024
# Fewer whole numbers than this agree by chance.
_FEWEST_INTEGERS = 4


def is_plain(sample: RngSample) -> bool:
    """It only draws from the global generators."""
    return all(event.shared and event.act == "draw" for event in sample.events)


def judge(seed_runs: SeedRuns, one: RngSample, other: RngSample) -> None:
    streams = _Streams(seed_runs, one, other)
    blamed: set[tuple[str, str]] = set()
    for origin, starts in streams.starts.items():
        if origin in seed_runs.base.steered or (origin.function, origin.file) in blamed:
            continue
        if any(rule(streams, starts) for rule in (_leak, _workers, _frozen, _restarted)):
            blamed.add((origin.function, origin.file))
            streams.steered |= {origin}
        elif streams.constant(starts) and (draws := _draws(starts)):
            seed_runs.notes.append(
                f"{draws[0].site.function} ({draws[0].site.source}) draws the same numbers under every seed. "
                "That is taken for a constant."
            )
    if (
        seed_runs.model
        and not one.events
        and not streams.ignores_seed
        and same_tree(*(s.result for s in streams.calls))
    ):
        seed_runs.report(
            [],
            kind="repeated-draws",
            when="from call to call",
            message="the seed decides the result, but each call gives the same one",
            fix="Look for a generator that is seeded anew on every call.",
        )
    if (
        streams.ignores_seed
        and not seed_runs.findings
        and not seed_runs.notes
        and any(e.act == "draw" for e in one.events)
    ):
        seed_runs.notes.append("It draws random numbers, but two seeds gave the same result.")


@dataclass
class _Streams:
    seed_runs: SeedRuns
    one: RngSample
    other: RngSample
    steered: frozenset[RngOrigin] = frozenset()
    """What has been blamed so far."""

    @cached_property
    def starts(self) -> dict[RngOrigin, list[StreamStart]]:
        return starts_of(self.one)

    @cached_property
    def ignores_seed(self) -> bool:
        return same_tree(self.one.result, self.other.result)

    @cached_property
    def calls(self) -> tuple[RngSample, RngSample]:
        return self.seed_runs.two_calls(SEED)

    @cached_property
    def in_eval_mode(self) -> set[RngSite] | None:
        try:
            return {event.site for event in self.seed_runs.run(SEED, eval_mode=True).events}
        except StepFailed:
            return None

    def constant(self, starts: list[StreamStart]) -> bool:
        origin = starts[0].event.origin
        theirs = {event.state for event in self.other.events if event.origin == origin}
        return any(start.event.state in theirs for start in starts)

    def recurs(self, starts: list[StreamStart]) -> bool:
        """A layer's next call draws the same numbers. A whole program may well start by seeding."""
        in_layer = self.seed_runs.model or any(start.event.site.layer_type for start in starts)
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

    def fewer_copies(self, starts: list[StreamStart]) -> bool:
        """The result holds copies, which go once these draws have streams of their own."""
        if not (copies := _copies_in(self.one.result)):
            return False
        return 2 * _copies_in(self.seed_runs.run(SEED, also=self.remedy(starts)).result) <= copies

    def remedy(self, starts: list[StreamStart]) -> frozenset[RngOrigin]:
        """A function that seeds one library's generator often seeds the others too."""
        event = starts[0].event
        alike = (
            o
            for o in self.starts
            if (o.act, o.function, o.file) == (event.act, event.site.function, event.site.file)
        )
        return self.steered.union(alike)

    def results_vary(self, starts: list[StreamStart]) -> bool:
        """With the remedy, by seed and from call to call."""
        first, second = self.seed_runs.two_calls(SEED, self.remedy(starts))
        third = self.seed_runs.run(OTHER_SEED, also=self.remedy(starts))
        return not (same_tree(first.result, second.result) or same_tree(first.result, third.result))

    def report(
        self, starts: list[StreamStart], confirmed: bool, *, kind: str, when: str, message: str, fix: str
    ) -> None:
        outcome = "the draws no longer repeat" if confirmed else "the result did not show the difference"
        self.seed_runs.report(
            [start.event.site for start in starts],
            kind=kind,
            when=when,
            message=f"{starts[0].event.site.function} {message}",
            fix=fix,
            proof=f"with a new stream there that follows the seed, {outcome}",
            confirmed=confirmed,
        )


def _draws(starts: Iterable[StreamStart]) -> list[Event]:
    return [draw for start in starts for draw in start.draws]


def _leak(streams: _Streams, starts: list[StreamStart]) -> bool:
    """A global generator is set to a state that it had before, and the program goes on from there."""
    event, leaking = starts[0].event, [start for start in starts if start.leaks]
    used = any(e.act == "draw" and e.shared and e.library == event.library for e in streams.one.events)
    if not leaking or not used:
        return False
    # A later seed that follows the user's ends the harm, as when only the first weights are fixed.
    ends = [
        [s]
        for group in streams.starts.values()
        for s in group
        if s.last and s.event.generator == event.generator
    ]
    if streams.constant(leaking) and any(map(streams.constant, ends)):
        how, when = "a constant, so every later draw ignores the seed", "from what the seed promises"
    elif streams.recurs(leaking):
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
    streams.report(
        leaking, streams.results_vary(leaking), kind="global-reseeded", when=when, message=message, fix=fix
    )
    return True


def _copied_by_workers(starts: list[StreamStart]) -> list[Event]:
    workers: dict[int, set[int]] = defaultdict(set)
    for draw in _draws(starts):
        workers[draw.state].add(draw.worker)
    return [draw for draw in _draws(starts) if len(workers[draw.state] - {0}) > 1]


def _workers(streams: _Streams, starts: list[StreamStart]) -> bool:
    if not (copied := _copied_by_workers(starts)):
        return False
    event, site = starts[0].event, copied[0].site
    # Two ways to share numbers on purpose: a seed for each item, and one order that the workers split.
    seeds = Counter(start.event.worker for start in starts if start.event.act != "draw")
    per_item = max(seeds.values(), default=0) > 1
    split = site.iterator is not None and (copied[0].picks or site.iterator == site.function)
    if (per_item or split) and not streams.fewer_copies(starts):
        return False
    after = streams.seed_runs.run(SEED, also=streams.remedy(starts))
    remedied = starts_of(after).get(event.origin, [])
    confirmed = bool(_draws(remedied)) and not _copied_by_workers(remedied)
    if event.act == "draw":
        message = (
            f"draws the same numbers in several workers: each starts with a copy of {generator_of(event)}"
        )
    else:
        message = (
            f"gives {generator_of(event)} the same seed in several workers, so they draw the same numbers"
        )
    fix = "Seed it anew in each worker: for a DataLoader, in worker_init_fn from get_worker_info().seed."
    streams.report(
        starts, confirmed, kind="workers-copy-draws", when="between workers", message=message, fix=fix
    )
    return True


def _frozen(streams: _Streams, starts: list[StreamStart]) -> bool:
    """Numbers that never change, where they are evidently not meant as a constant."""
    event, draws = starts[0].event, _draws(starts)
    if draws and streams.constant(starts):
        sampling = any(draw.picks and not (draw.site.layer_type or streams.seed_runs.model) for draw in draws)
        unmeant = sampling or draws[0].unseeded or (event.shared and event.act == "draw")
        if not ((streams.ignores_seed and unmeant) or streams.is_noise(draws)):
            return False
        seed = "was never seeded, and so has a constant seed" if draws[0].unseeded else "has a constant seed"
        message = f"draws the same numbers under every seed: {generator_of(draws[0])} {seed}"
        kind, when = "constant-seed", "from what the seed promises"
    elif draws and streams.recurs(starts) and streams.is_noise(draws):
        message = f"draws the same numbers on every call: {generator_of(draws[0])} starts from the same state"
        kind, when = "repeated-draws", "from call to call"
    else:
        return False
    streams.report(starts, streams.results_vary(starts), kind=kind, when=when, message=message, fix=_ONCE)
    return True


def _restarted(streams: _Streams, starts: list[StreamStart]) -> bool:
    """Within one run, a stream starts over, or two generators hold the same one."""
    event, draws = starts[0].event, _draws(starts)
    earlier = [e for e in streams.one.events if e.act == "draw"] if event.act == "restore" else draws
    counts = Counter((draw.worker, draw.state) for draw in earlier)
    if not (copied := [draw for draw in draws if counts[draw.worker, draw.state] > 1]):
        return False
    if any(draw.site.layer_type for draw in copied) and not any(start.leaks for start in starts):
        # One layer may replay a mask over time steps on purpose; two generators in step are an accident.
        twins = event.act == "draw" and len({draw.generator for draw in copied}) > 1
        if not (streams.is_noise(copied) and (twins or streams.fewer_copies(starts))):
            return False
    elif not streams.fewer_copies(starts):
        return False
    after = _draws(starts_of(streams.seed_runs.run(SEED, also=streams.remedy(starts))).get(event.origin, []))
    confirmed = bool(after) and len({(draw.worker, draw.state) for draw in after}) == len(after)
    message = f"draws the same numbers more than once: {generator_of(copied[0])} starts again from one state"
    fix = "Give each use a seed of its own, as a sampler's set_epoch does, or seed once and let it run on."
    streams.report(
        starts, confirmed, kind="repeated-draws", when="between draws of one run", message=message, fix=fix
    )
    return True


def _copies_in(result: Tree) -> int:
    """How many items of a container, or rows of an array, are copies of another."""
    contents: dict[tuple[str, ...], list[bytes]] = defaultdict(list)
    weights: dict[tuple[str, ...], int] = defaultdict(int)
    for path, leaf in result.items():
        steps = tuple(filter(None, _STEP.split(path)))
        parts = [(steps[:depth], leaf) for depth in range(1, len(steps) + 1)]
        if isinstance(leaf, Array) and leaf.data.ndim:
            rows = enumerate(leaf.data[:_MOST_ROWS])
            parts += [((*steps, str(number)), Array(row, leaf.dtype)) for number, row in rows]
        for key, part in parts:
            content = part.data.tobytes() if isinstance(part, Array) else str(part).encode(errors="replace")
            contents[key].append(hashlib.blake2b(content, digest_size=8).digest())
            weights[key] += _weight(part) if isinstance(part, Array) else 1
    telling = [(key[:-1], *parts) for key, parts in contents.items() if weights[key] >= _FEWEST_INTEGERS]
    return len(telling) - len(set(telling))


def _weight(array: Array) -> int:
    """How unlikely it is to come twice by chance. Zeros, and any other fill, come often."""
    data = array.data
    if not data.any() or (data.size > 1 and (data == data.flat[0]).all()):
        return 0
    return _FEWEST_INTEGERS if array.inexact and (data != data.round()).any() else int(data.size)
