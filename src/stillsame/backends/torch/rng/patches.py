"""Replaces NumPy's ways to make a generator, and on request the clock and entropy, for one run."""

from __future__ import annotations

import hashlib
import os
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from stillsame.backends.torch.rng.calls import CLOCKS
from stillsame.backends.torch.rng.journal import Journal
from stillsame.backends.torch.rng.polling import Polling
from stillsame.backends.torch.rng.sites import is_users
from stillsame.backends.torch.state import generators
from stillsame.core.capabilities.rng import CLOCK, ENTROPY

_MAKERS = ("default_rng", "RandomState", "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
# Far enough back to change a seed made of whole seconds or minutes, and too near to expire anything.
_SECONDS_BACK = 67
_TICK = 1e-3


class _StandIn:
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


def clock_readings() -> dict[str, float]:
    return {name: getattr(time, name)() for name in CLOCKS}


class StandIns:
    """One that outlives the run, because the user's code kept it, only passes its calls on."""

    def __init__(self, journal: Journal, polling: Polling, readings: dict[str, float]) -> None:
        self._journal, self._polling, self._readings = journal, polling, readings
        self._ticks = 0
        self._replaced: list[tuple[dict[str, Any], str, _StandIn]] = []
        self._covered: set[int] = set()
        self._active = False
        self.busy = False
        """NumPy is making a generator. It reads entropy then, even if it is given a seed."""
        instead = {getattr(np.random, name): self._make for name in _MAKERS}
        instead[np.random.seed] = self._seed
        self._homes = [vars(np.random)]
        if any(origin.act == "read" for origin in journal.steered):
            instead |= {getattr(time, name): partial(self._clock, name) for name in CLOCKS}
            instead[os.urandom] = self._urandom
            self._homes += [vars(time), vars(os), vars(random)]
        self._by_id = {id(real): _StandIn(real, partial(self._guarded, f)) for real, f in instead.items()}

    def put_on(self) -> None:
        self._active = True
        for names in self._homes:
            self.cover(names)
        for names, name, stand_in in self._replaced:
            if names.get(name) is stand_in._real:
                names[name] = stand_in

    def take_off(self) -> None:
        self._active = False
        for names, name, stand_in in self._replaced:
            if names.get(name) is stand_in:
                names[name] = stand_in._real

    def cover(self, names: dict[str, Any]) -> None:
        """A module's globals: `from numpy.random import default_rng` made a name of its own there."""
        if id(names) in self._covered:
            return
        self._covered.add(id(names))
        for name, value in list(names.items()):
            if stand_in := self._by_id.get(id(value)):
                names[name] = stand_in
                self._replaced.append((names, name, stand_in))
            elif issubclass(type(value), generators.NUMPY_GENERATORS):
                self._polling.adopt(value)

    def _guarded(self, instead: Callable[..., Any], real: Any, frame: FrameType, /, *a: Any, **k: Any) -> Any:
        watched = self._active and sys.getprofile() is not None  # not so in another thread
        return instead(real, frame, *a, **k) if watched else real(*a, **k)

    def _unheard(self, real: Any, frame: FrameType, args: Any, kwargs: Any) -> Any:
        self._polling.look(frame, frame.f_lineno)
        self.busy = True
        try:
            return real(*args, **kwargs)
        finally:
            self.busy = False

    def _make(self, real: Any, frame: FrameType, /, *args: Any, **kwargs: Any) -> Any:
        made = self._unheard(real, frame, args, kwargs)
        if not self._polling.knows(made):
            self._polling.seeded(made, frame, unseeded=_all_none(args, kwargs))
        return made

    def _seed(self, real: Any, frame: FrameType, /, *args: Any, **kwargs: Any) -> None:
        self._unheard(real, frame, args, kwargs)
        self._polling.seeded(generators.numpy_global(), frame, unseeded=_all_none(args, kwargs))

    def _clock(self, name: str, real: Any, frame: FrameType) -> Any:
        if not (is_users(frame) and self._journal.read(CLOCK, frame)):
            return real()
        self._ticks += 1  # it must go on, or a loop that waits for it would never end
        seconds = self._ticks * _TICK - _SECONDS_BACK
        return self._readings[name] + (round(seconds * 1e9) if name.endswith("_ns") else seconds)

    def _urandom(self, real: Any, frame: FrameType, size: int) -> Any:
        if self.busy or not self._journal.read(ENTROPY, frame):
            return real(size)
        self._ticks += 1
        return hashlib.shake_128(
            repr((self._journal.salt, self._journal.worker, self._ticks)).encode()
        ).digest(size)


def _all_none(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return all(value is None for value in (*args, *kwargs.values()))
