"""Groups a run's draws by the event that decided their numbers."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from stillsame.core.capabilities.rng import Event, Origin, Sample


@dataclass
class Start:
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


def starts_of(sample: Sample) -> dict[Origin, list[Start]]:
    found: list[Start] = []
    stacks: dict[tuple[int, int], list[Start]] = defaultdict(list)
    for event in sample.events:
        stack = stacks[event.worker, event.generator]
        if event.act == "draw" and stack:
            stack[-1].draws.append(event)
        elif event.act == "draw":
            found.append(Start(event, [event]))
        elif event.act == "seed" or (event.act == "restore" and not _closes(event, stack)):
            stack.append(Start(event))
            found.append(stack[-1])
    for stack in filter(None, stacks.values()):
        stack[-1].last = True
    by_origin: dict[Origin, list[Start]] = defaultdict(list)
    for start in found:
        # A state that is set, used and put back is a replay, as in activation checkpointing.
        if not (start.event.act == "restore" and start.scoped):
            by_origin[start.event.origin].append(start)
    return dict(by_origin)


def _closes(restore: Event, stack: list[Start]) -> bool:
    for depth, start in enumerate(stack):
        if start.event.before == restore.after:
            for inner in stack[depth:]:
                inner.scoped = True
            del stack[depth:]
            return True
    return restore.before == restore.after
