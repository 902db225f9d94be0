"""Sees the calls into C that seed a generator, draw from Python's, or read the clock or entropy."""

from __future__ import annotations

import random
from types import FrameType
from typing import Any

import torch

from stillsame.backends.torch.rng.journal import Journal
from stillsame.backends.torch.rng.sites import PICKS, is_users, names_on
from stillsame.backends.torch.state import generators
from stillsame.core.capabilities.rng import CLOCK, ENTROPY, Act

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
NAMES = frozenset({*_ACTS, *CLOCKS, *_DATES, "urandom"})


class Calls:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._before = 0

    def starts(self, function: Any, frame: FrameType) -> None:
        journal, name, owner = self._journal, function.__name__, function.__self__
        if name not in _ACTS:
            self._read(name, getattr(owner, "__name__", None), frame)
        elif _is_generator(owner):
            if _ACTS[name] == "draw" or not generators.is_blank(owner):  # a new one keeps its first seed
                journal.memory.keep(owner)
            if _ACTS[name] != "draw":
                self._before = generators.fingerprint(owner)
            elif users := journal.sites.users_frame(frame):
                journal.draws += 1
                if journal.wants("draw", frame) and (site := journal.sites.of(frame)):
                    journal.steer(journal.origin("draw", owner, site), owner)
                    picks = bool(PICKS & names_on(users.f_code, users.f_lineno))
                    journal.note("draw", owner, site, generators.fingerprint(owner), picks=picks)

    def returned(self, function: Any, frame: FrameType) -> None:
        journal, name, owner = self._journal, function.__name__, function.__self__
        act = _ACTS.get(name, "draw")
        if act == "draw" or not _is_generator(owner) or not journal.wants(act, frame):
            return
        if site := journal.sites.of(frame):
            # torch's `seed` takes none; Python's is called by a wrapper that holds the seed as `a`.
            unseeded = name == "seed" and (
                isinstance(owner, torch.Generator) or frame.f_locals.get("a", 0) is None
            )
            journal.note(act, owner, site, self._before, unseeded=unseeded)

    def _read(self, name: str, owner: object, frame: FrameType) -> None:
        # Loggers and queues read the clock all the time, so only the user's own reads count.
        clock = is_users(frame) and owner == ("time" if name in CLOCKS else "datetime")
        if clock or name == "urandom":
            self._journal.read(CLOCK if clock else ENTROPY, frame)


def _is_generator(owner: object) -> bool:
    return isinstance(owner, torch.Generator | random.Random) and generators.is_generator(owner)
