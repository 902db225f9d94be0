"""Keeps the events of one run, and steers the generators that the run was asked to steer."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from stillsame.backends.torch.rng.sites import Sites
from stillsame.backends.torch.state import generators
from stillsame.core.capabilities.rng import Act, Event, RngOrigin, RngSite

# A loop may draw millions of times, and its first draws tell as much.
_MOST_FROM_A_LINE = 64
# A loader may make a generator for each item. Those that outlive a run are met early.
_MOST_KEPT = 4096


@dataclass
class GeneratorMemory:
    """What the runs of one `RngWatcher` share."""

    first_states: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    """Each generator that was touched, and its state until then."""
    numpy: list[Any] = field(default_factory=list)
    """NumPy's bit generators that were there before the first run."""
    drawn_from: dict[RngOrigin, set[int]] = field(default_factory=dict)

    def keep(self, generator: Any) -> None:
        key = generators.identity(generator)
        if key not in self.first_states and len(self.first_states) < _MOST_KEPT:
            self.first_states[key] = generator, generators.state_of(generator)

    def restore(self) -> None:
        for generator, state in reversed(self.first_states.values()):
            generators.set_state(generator, state)


@dataclass
class EventLog:
    sites: Sites
    memory: GeneratorMemory
    write: Callable[[Event], object]
    steered: frozenset[RngOrigin]
    salt: tuple[int, ...]
    """The seed, and the number of calls since."""
    worker: int = 0
    draws: int = 0
    _counts: Counter[tuple[Any, ...]] = field(default_factory=Counter)
    _streams: Counter[RngOrigin] = field(default_factory=Counter)
    _steered_already: set[int] = field(default_factory=set)

    def wants(self, act: Act, frame: FrameType, line: int | None = None) -> bool:
        """Whether to look at this event at all. It is asked before the stack is read, which is slow."""
        users = self.sites.users_frame(frame) or frame
        owner = users.f_locals.get("self")
        key = act, id(users.f_code), line or users.f_lineno, id(owner)
        self._counts[key] += 1
        return self._counts[key] <= _MOST_FROM_A_LINE or (bool(self.steered) and act != "draw")

    def origin(self, act: Act, generator: Any, site: RngSite) -> RngOrigin:
        library, shared = generators.library_of(generator), generators.is_global(generator)
        return RngOrigin(act, library, shared, site.function, site.file)

    def steer(self, origin: RngOrigin, generator: Any) -> None:
        """A generator that is drawn from gets one new stream a run; one that is seeded, one each time."""
        key = generators.identity(generator)
        if origin not in self.steered or (origin.act == "draw" and key in self._steered_already):
            return
        self._steered_already.add(key)
        self._streams[origin] += 1
        recipe = self.salt, self.worker, tuple(origin), self._streams[origin]
        generators.reseed(generator, zlib.crc32(repr(recipe).encode()))

    def note(self, act: Act, generator: Any, site: RngSite, before: int, **facts: bool) -> None:
        origin, key = self.origin(act, generator, site), generators.identity(generator)
        if act == "draw":
            self.memory.drawn_from.setdefault(origin, set()).add(key)
        else:
            self.steer(origin, generator)
        after = generators.fingerprint(generator)
        self.write(
            Event(act, origin.library, site, origin.shared, key, before, after, worker=self.worker, **facts)
        )

    def read(self, what: str, frame: FrameType) -> bool:
        """Note a reading of the clock or of entropy, and say whether it is to be pinned."""
        if not (self.wants("read", frame) and (site := self.sites.of(frame))):
            return False
        event = Event("read", what, site, worker=self.worker)
        self.write(event)
        return event.origin in self.steered
