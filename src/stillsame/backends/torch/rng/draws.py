"""Sees Python's draws through the profiler's hook, and torch's at the dispatcher."""

from __future__ import annotations

import random
import sys
import zlib
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch

from stillsame.backends.torch import private
from stillsame.backends.torch.arrays import view_of
from stillsame.backends.torch.rng.dropouts import UnusedDropouts
from stillsame.backends.torch.rng.event_log import EventLog
from stillsame.backends.torch.rng.sites import PICKS, Sites, is_users, names_on
from stillsame.backends.torch.state import generators
from stillsame.core.capabilities.rng import CLOCK, ENTROPY, Act, RngStep
from stillsame.core.values import Array

_ACTS: dict[str, Act] = {
    "random": "draw",
    "getrandbits": "draw",
    "seed": "seed",
    "manual_seed": "seed",
    "setstate": "restore",
    "set_state": "restore",
    "__setstate__": "restore",
}
CLOCKS = [name + unit for name in ("time", "perf_counter", "monotonic") for unit in ("", "_ns")]
_DATES = {"now", "utcnow", "today"}
WATCHED_BUILTINS = frozenset({*_ACTS, *CLOCKS, *_DATES, "urandom"})

_MOST_STEPS = 200_000
_DEEPEST_CONTAINER = 4


class BuiltinCalls:
    """Calls into C that seed a generator, draw from Python's, or read the clock or entropy."""

    def __init__(self, event_log: EventLog) -> None:
        self._event_log = event_log
        self._before = 0

    def starts(self, function: Any, frame: FrameType) -> None:
        event_log, name, owner = self._event_log, function.__name__, function.__self__
        if name not in _ACTS:
            self._read(name, getattr(owner, "__name__", None), frame)
        elif _is_generator(owner):
            if _ACTS[name] == "draw" or not generators.is_blank(owner):  # a new one keeps its first seed
                event_log.memory.keep(owner)
            if _ACTS[name] != "draw":
                self._before = generators.fingerprint(owner)
            elif users := event_log.sites.users_frame(frame):
                event_log.draws += 1
                if event_log.wants("draw", frame) and (site := event_log.sites.of(frame)):
                    event_log.steer(event_log.origin("draw", owner, site), owner)
                    picks = bool(PICKS & names_on(users.f_code, users.f_lineno))
                    event_log.note("draw", owner, site, generators.fingerprint(owner), picks=picks)

    def returned(self, function: Any, frame: FrameType) -> None:
        event_log, name, owner = self._event_log, function.__name__, function.__self__
        act = _ACTS.get(name, "draw")
        if act == "draw" or not _is_generator(owner) or not event_log.wants(act, frame):
            return
        if site := event_log.sites.of(frame):
            # torch's `seed` takes none; Python's is called by a wrapper that holds the seed as `a`.
            unseeded = name == "seed" and (
                isinstance(owner, torch.Generator) or frame.f_locals.get("a", 0) is None
            )
            event_log.note(act, owner, site, self._before, unseeded=unseeded)

    def _read(self, name: str, owner: object, frame: FrameType) -> None:
        # Loggers and queues read the clock all the time, so only the user's own reads count.
        clock = is_users(frame) and owner == ("time" if name in CLOCKS else "datetime")
        if clock or name == "urandom":
            self._event_log.read(CLOCK if clock else ENTROPY, frame)


def _is_generator(owner: object) -> bool:
    return isinstance(owner, torch.Generator | random.Random) and generators.is_generator(owner)


class StepLog:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self.found: list[RngStep] = []
        self.in_operator = False
        """An operator written in Python is one step, whatever it calls."""

    def add(self, frame: FrameType, operator: str | None, given: int, result: object) -> None:
        if not self.in_operator and len(self.found) < _MOST_STEPS and (site := self._sites.of(frame)):
            self.found.append(RngStep(site, operator, given, fingerprint(result)))


def fingerprint(value: object, depth: int = 0) -> int:
    """Of arrays, numbers and text, and containers of them. It is the same in every process."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        with private.without_modes():
            leaf = view_of(value)
        return zlib.crc32(leaf.data.tobytes() if isinstance(leaf, Array) else str(leaf).encode())
    if isinstance(value, str | bytes | int | float):
        return zlib.crc32(ascii(value).encode())
    if not isinstance(value, list | tuple | dict | set | frozenset) or depth == _DEEPEST_CONTAINER:
        return 0
    parts = [fingerprint(part, depth + 1) for part in (value.items() if isinstance(value, dict) else value)]
    return zlib.crc32(repr(sorted(parts) if isinstance(value, set | frozenset) else parts).encode())


class OperatorDraws(private.UncompiledMode):
    """Sees torch's draws, and on request fingerprints what each operator takes and gives."""

    def __init__(
        self, event_log: EventLog, unused: UnusedDropouts, steps: StepLog | None, watching: Callable[[], bool]
    ) -> None:
        super().__init__()
        self._event_log, self._steps, self._watching = event_log, steps, watching
        self._unused = unused

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._unused.use((*args, *kwargs.values()))
        if torch.Tag.nondeterministic_seeded in private.tags(func) and self._watching():
            return self._drawing(func, args, kwargs)
        name = private.operator_name(func)
        if self._steps is None or "empty" in name or private.is_view(func):
            return func(*args, **kwargs)
        # What a fill or a copy overwrites may be uninitialised, and has no bearing on the result.
        given = fingerprint([args[1:] if name in ("copy_", "fill_", "zero_") else args, kwargs])
        self._steps.in_operator = True
        try:
            result = func(*args, **kwargs)
        finally:
            self._steps.in_operator = False
        self._steps.add(sys._getframe(), name, given, result)
        return result

    def _drawing(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Not this very frame: holding that makes a cycle, which keeps all the callers' tensors alive.
        event_log, frame = self._event_log, sys._getframe(1)
        own = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
        candidates = own or generators.torch_generators()
        site = event_log.sites.of(frame) if event_log.wants("draw", frame) else None
        for generator in candidates:
            event_log.memory.keep(generator)
            if site:
                event_log.steer(event_log.origin("draw", generator, site), generator)
        states = [generators.fingerprint(generator) for generator in candidates]
        result = func(*args, **kwargs)
        for generator, before in zip(candidates, states, strict=True):
            if generators.fingerprint(generator) != before:  # fused attention has the tag at a rate of 0 too
                event_log.draws += 1
                if site:
                    picks = private.operator_name(func).rstrip("_") in PICKS
                    unseeded = bool(own) and generators.is_blank(generator)
                    event_log.note("draw", generator, site, before, picks=picks, unseeded=unseeded)
        return result
