"""The runs made of one function or model, and what has been found in them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stillsame.comparison.result import Result
from stillsame.core.capabilities.rng import Event, RngOrigin, RngPlan, RngSample, RngSite, RngWatcher
from stillsame.core.values import same_tree
from stillsame.report import Finding

SEED, OTHER_SEED = 1201, 0


@dataclass
class SeedRuns:
    rng_watcher: RngWatcher
    model: bool
    """Places are module paths, not function names."""
    check: str = "seeding"
    base: RngPlan = field(default_factory=lambda: RngPlan(None))
    """It holds the remedies for what has been found, so that the search can go on past it."""
    repeats: bool = True
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    undecided: str | None = None
    _latest: dict[RngPlan, RngSample] = field(default_factory=dict)

    def run(self, seed: int | None, *, also: frozenset[RngOrigin] = frozenset(), **options: Any) -> RngSample:
        take = replace(self.base, seed=seed, steered=self.base.steered | also, **options)
        sample = self._latest[take] = self.rng_watcher.sample(take)
        return sample

    def latest(self, seed: int) -> RngSample:
        return self._latest.get(replace(self.base, seed=seed)) or self.run(seed)

    def two_calls(self, seed: int, also: frozenset[RngOrigin] = frozenset()) -> tuple[RngSample, RngSample]:
        return self.run(seed, also=also), self.run(None, also=also)

    def agrees(self, runs: int, seed: int, **options: Any) -> bool:
        first = self.run(seed, **options)
        return all(same_tree(first.result, self.run(seed, **options).result) for _ in range(runs - 1))

    def rewind_to_here(self) -> None:
        self.rng_watcher.mark()
        self.base = replace(self.base, rewind=True)

    def result(self) -> Result:
        if self.undecided:
            return Result("inconclusive", self.undecided, self.findings, self.notes)
        return Result("differs" if self.findings else "identical", None, self.findings, self.notes)

    def place(self, site: RngSite) -> str:
        return (site.module or "") if self.model else site.function

    def report(
        self,
        sites: Sequence[RngSite],
        *,
        kind: str,
        when: str,
        message: str,
        fix: str,
        proof: str | None = None,
        confirmed: bool = False,
        **evidence: Any,
    ) -> None:
        """One finding for all the sites, which share a cause. Without any, the place is unknown."""
        places = list(dict.fromkeys(map(self.place, sites)))
        if any((found.kind, [found.where]) == (kind, places[:1]) for found in self.findings):
            return
        facts: dict[str, Any] = {"when": when, "proof": proof, "also_at": places[1:], **evidence}
        if sites:
            facts |= {
                "function": sites[0].function,
                "layer_type": sites[0].layer_type if self.model else None,
            }
        self.findings.append(
            Finding(
                check=self.check,
                kind=kind,
                where=places[0] if places else None,
                source=sites[0].source if sites else None,
                message=message,
                confirmed=confirmed,
                evidence={name: value for name, value in facts.items() if value not in (None, [])},
                fix=fix,
            )
        )


def generator_of(event: Event) -> str:
    if event.shared:
        return f"{event.library}'s global generator"
    inside = event.site.iterator
    elsewhere = f" in {inside}" if inside and inside != event.site.function and event.picks else ""
    return f"a private {event.library} generator{elsewhere}"


@dataclass
class StreamStart:
    event: Event
    """What set the generator's state. If nothing in the run did, a draw from it."""
    draws: list[Event] = field(default_factory=list)
    scoped: bool = False
    """The state from before was put back later, as `fork_rng` does."""
    last: bool = False
    """Nothing else set the state after it."""

    @property
    def leaks(self) -> bool:
        """The rest of the program draws from the state that it set."""
        return self.event.shared and self.event.act != "draw" and not self.scoped


def starts_of(sample: RngSample) -> dict[RngOrigin, list[StreamStart]]:
    """Groups a run's draws by the event that decided their numbers."""
    found: list[StreamStart] = []
    stacks: dict[tuple[int, int], list[StreamStart]] = defaultdict(list)
    for event in sample.events:
        stack = stacks[event.worker, event.generator]
        if event.act == "draw" and stack:
            stack[-1].draws.append(event)
        elif event.act == "draw":
            found.append(StreamStart(event, [event]))
        elif event.act == "seed" or (event.act == "restore" and not _closes(event, stack)):
            stack.append(StreamStart(event))
            found.append(stack[-1])
    for stack in filter(None, stacks.values()):
        stack[-1].last = True
    by_origin: dict[RngOrigin, list[StreamStart]] = defaultdict(list)
    for start in found:
        # A state that is set, used and put back is a replay, as in activation checkpointing.
        if not (start.event.act == "restore" and start.scoped):
            by_origin[start.event.origin].append(start)
    return dict(by_origin)


def _closes(restore: Event, stack: list[StreamStart]) -> bool:
    for depth, start in enumerate(stack):
        if start.event.before == restore.after:
            for inner in stack[depth:]:
                inner.scoped = True
            del stack[depth:]
            return True
    return restore.before == restore.after
