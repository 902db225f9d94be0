"""Sees NumPy's draws, which no hook reports, by looking at its generators after each line."""

from __future__ import annotations

from collections import deque
from types import FrameType
from typing import Any

import numpy as np

from stillsame.backends.torch.rng.journal import Journal
from stillsame.backends.torch.rng.sites import PICKS, names_on
from stillsame.backends.torch.state import generators
from stillsame.core.capabilities.rng import Act

# A loader may make a generator for each item, and then only the latest are still in use.
_NEWEST_KEPT = 32
# Some seconds' worth. Past it the run goes on at full speed, with NumPy unwatched.
_MOST_LOOKS = 3_000_000
_RESTORES = {"set_state", "state=", "__setstate__"}


class _Polled:
    def __init__(self, bits: np.random.BitGenerator) -> None:
        self.bits, self.read = bits, generators.numpy_reader(bits)
        self.state = self.read()


class Polling:
    def __init__(self, journal: Journal, *, spawned: bool) -> None:
        self._journal, self._spawned = journal, spawned
        self._polled: dict[int, _Polled] = {}
        self._newest: deque[int] = deque()
        self._looks = 0
        for generator in (generators.numpy_global(), *journal.memory.numpy):
            self.adopt(generator)

    @property
    def exhausted(self) -> bool:
        return self._looks > _MOST_LOOKS

    def adopt(self, generator: Any) -> None:
        """One that was there before the run. Its draws cannot be intercepted, so it is steered now."""
        bits, memory = generators.bits_of(generator), self._journal.memory
        if id(bits) in self._polled:
            return
        memory.keep(generator)
        for origin in sorted(self._journal.steered):
            # A spawned worker has copies, which nothing ties to the generators of an earlier run.
            alike = (origin.act, origin.library, origin.shared) == (
                "draw",
                "NumPy",
                generators.is_global(bits),
            )
            if alike and (self._spawned or id(bits) in memory.drawn_from.get(origin, ())):
                self._journal.steer(origin, generator)
        self._polled[id(bits)] = _Polled(bits)

    def seeded(self, generator: Any, frame: FrameType, *, unseeded: bool) -> None:
        """Just after it was made or given a seed."""
        bits = generators.bits_of(generator)
        known = self._polled.get(id(bits))
        if self._journal.wants("seed", frame) and (site := self._journal.sites.of(frame)):
            before = generators.digest(known.state) if known else 0
            self._journal.note("seed", bits, site, before, unseeded=unseeded)
        if known:
            known.state = known.read()
            return
        self._polled[id(bits)] = _Polled(bits)
        self._newest.append(id(bits))
        if len(self._newest) > _NEWEST_KEPT:
            del self._polled[self._newest.popleft()]

    def copied(self, value: object, frame: FrameType) -> None:
        """A copy of a generator starts from a given state, as one that is seeded does."""
        if issubclass(type(value), generators.NUMPY_GENERATORS) and not self.knows(value):
            self.seeded(value, frame, unseeded=False)

    def knows(self, generator: Any) -> bool:
        return id(generators.bits_of(generator)) in self._polled

    def look(self, frame: FrameType | None, line: int) -> None:
        """Whatever changed since the last look is this line's doing."""
        self._looks += len(self._polled)
        for polled in self._polled.values():
            if (state := polled.read()) != polled.state:
                if frame is not None:
                    self._changed(polled, state, frame, line)
                polled.state = polled.read()

    def _changed(self, polled: _Polled, state: bytes, frame: FrameType, line: int) -> None:
        names = names_on(frame.f_code, line)
        act: Act = "restore" if names & _RESTORES else "draw"
        if act == "draw" and generators.newly_seeded(polled.bits, polled.state, state):
            act = "seed"
        self._journal.draws += act == "draw"
        if self._journal.wants(act, frame, line) and (site := self._journal.sites.of(frame, line)):
            picks = act == "draw" and bool(names & PICKS)
            self._journal.note(act, polled.bits, site, generators.digest(polled.state), picks=picks)
