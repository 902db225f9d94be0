"""Sees what no hook reports: polls NumPy's generators, and patches its seeding, the clock and entropy."""

from __future__ import annotations

import hashlib
import os
import random
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from stillsame.backends.torch.rng.draws import CLOCKS
from stillsame.backends.torch.rng.event_log import EventLog
from stillsame.backends.torch.rng.sites import PICKS, is_users, names_on
from stillsame.backends.torch.state import generators
from stillsame.core.capabilities.rng import CLOCK, ENTROPY, Act

# A loader may make a generator for each item, and then only the latest are still in use.
_NEWEST_KEPT = 32
# Some seconds' worth. Past it the run goes on at full speed, with NumPy unwatched.
_MOST_LOOKS = 3_000_000
_RESTORES = {"set_state", "state=", "__setstate__"}

_MAKERS = ("default_rng", "RandomState", "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
# Far enough back to change a seed made of whole seconds or minutes, and too near to expire anything.
_SECONDS_BACK = 67
_TICK = 1e-3


class _Polled:
    def __init__(self, bits: np.random.BitGenerator) -> None:
        self.bits, self.read = bits, generators.numpy_reader(bits)
        self.state = self.read()


class NumpyPolling:
    """No hook reports NumPy's draws, so its generators are looked at after each line."""

    def __init__(self, event_log: EventLog, *, spawned: bool) -> None:
        self._event_log, self._spawned = event_log, spawned
        self._polled: dict[int, _Polled] = {}
        self._newest: deque[int] = deque()
        self._looks = 0
        for generator in (generators.numpy_global(), *event_log.memory.numpy):
            self.adopt(generator)

    @property
    def exhausted(self) -> bool:
        return self._looks > _MOST_LOOKS

    def adopt(self, generator: Any) -> None:
        """One that was there before the run. Its draws cannot be intercepted, so it is steered now."""
        bits, memory = generators.bits_of(generator), self._event_log.memory
        if id(bits) in self._polled:
            return
        memory.keep(generator)
        for origin in sorted(self._event_log.steered):
            # A spawned worker has copies, which nothing ties to the generators of an earlier run.
            alike = (origin.act, origin.library, origin.shared) == (
                "draw",
                "NumPy",
                generators.is_global(bits),
            )
            if alike and (self._spawned or id(bits) in memory.drawn_from.get(origin, ())):
                self._event_log.steer(origin, generator)
        self._polled[id(bits)] = _Polled(bits)

    def seeded(self, generator: Any, frame: FrameType, *, unseeded: bool) -> None:
        """Just after it was made or given a seed."""
        bits = generators.bits_of(generator)
        known = self._polled.get(id(bits))
        if self._event_log.wants("seed", frame) and (site := self._event_log.sites.of(frame)):
            before = generators.digest(known.state) if known else 0
            self._event_log.note("seed", bits, site, before, unseeded=unseeded)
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
        self._event_log.draws += act == "draw"
        if self._event_log.wants(act, frame, line) and (site := self._event_log.sites.of(frame, line)):
            picks = act == "draw" and bool(names & PICKS)
            self._event_log.note(act, polled.bits, site, generators.digest(polled.state), picks=picks)


class _Patch:
    """Not a function, so that it can stand for a class in `isinstance`, annotations and base lists."""

    def __init__(self, real: Any, instead: Callable[..., Any]) -> None:
        self._real, self._instead = real, instead

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._instead(self._real, sys._getframe(1), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._real)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self._real)

    def __mro_entries__(self, bases: object) -> tuple[Any]:
        return (self._real,)

    def __or__(self, other: Any) -> Any:
        return self._real | other

    def __ror__(self, other: Any) -> Any:
        return other | self._real

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self._real,)


def _itself(value: Any) -> Any:
    return value


def read_clocks() -> dict[str, float]:
    return {name: getattr(time, name)() for name in CLOCKS}


class Patches:
    """One that outlives the run, because the user's code kept it, only passes its calls on."""

    def __init__(self, event_log: EventLog, polling: NumpyPolling, clock_starts: dict[str, float]) -> None:
        self._event_log, self._polling, self._clock_starts = event_log, polling, clock_starts
        self._ticks = 0
        self._replaced: list[tuple[dict[str, Any], str, _Patch]] = []
        self._covered: set[int] = set()
        self._active = False
        self.busy = False
        """NumPy is making a generator. It reads entropy then, even if it is given a seed."""
        instead = {getattr(np.random, name): self._make for name in _MAKERS}
        instead[np.random.seed] = self._seed
        self._homes = [vars(np.random)]
        if any(origin.act == "read" for origin in event_log.steered):
            instead |= {getattr(time, name): partial(self._clock, name) for name in CLOCKS}
            instead[os.urandom] = self._urandom
            self._homes += [vars(time), vars(os), vars(random)]
        self._by_id = {id(real): _Patch(real, partial(self._guarded, f)) for real, f in instead.items()}

    def apply(self) -> None:
        self._active = True
        for names in self._homes:
            self.cover(names)
        for names, name, patch in self._replaced:
            if names.get(name) is patch._real:
                names[name] = patch

    def revert(self) -> None:
        self._active = False
        for names, name, patch in self._replaced:
            if names.get(name) is patch:
                names[name] = patch._real

    def cover(self, names: dict[str, Any]) -> None:
        """A module's globals: `from numpy.random import default_rng` made a name of its own there."""
        if id(names) in self._covered:
            return
        self._covered.add(id(names))
        for name, value in list(names.items()):
            if patch := self._by_id.get(id(value)):
                names[name] = patch
                self._replaced.append((names, name, patch))
            elif issubclass(type(value), generators.NUMPY_GENERATORS):
                self._polling.adopt(value)

    def _guarded(self, instead: Callable[..., Any], real: Any, frame: FrameType, /, *a: Any, **k: Any) -> Any:
        watched = self._active and sys.getprofile() is not None  # not so in another thread
        return instead(real, frame, *a, **k) if watched else real(*a, **k)

    def _unrecorded(self, real: Any, frame: FrameType, args: Any, kwargs: Any) -> Any:
        self._polling.look(frame, frame.f_lineno)
        self.busy = True
        try:
            return real(*args, **kwargs)
        finally:
            self.busy = False

    def _make(self, real: Any, frame: FrameType, /, *args: Any, **kwargs: Any) -> Any:
        made = self._unrecorded(real, frame, args, kwargs)
        if not self._polling.knows(made):
            self._polling.seeded(made, frame, unseeded=_all_none(args, kwargs))
        return made

    def _seed(self, real: Any, frame: FrameType, /, *args: Any, **kwargs: Any) -> None:
        self._unrecorded(real, frame, args, kwargs)
        self._polling.seeded(generators.numpy_global(), frame, unseeded=_all_none(args, kwargs))

    def _clock(self, name: str, real: Any, frame: FrameType) -> Any:
        if not (is_users(frame) and self._event_log.read(CLOCK, frame)):
            return real()
        self._ticks += 1  # it must go on, or a loop that waits for it would never end
        seconds = self._ticks * _TICK - _SECONDS_BACK
        return self._clock_starts[name] + (round(seconds * 1e9) if name.endswith("_ns") else seconds)

    def _urandom(self, real: Any, frame: FrameType, size: int) -> Any:
        if self.busy or not self._event_log.read(ENTROPY, frame):
            return real(size)
        self._ticks += 1
        return hashlib.shake_128(
            repr((self._event_log.salt, self._event_log.worker, self._ticks)).encode()
        ).digest(size)


def _all_none(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return all(value is None for value in (*args, *kwargs.values()))
