"""Sees torch's draws at the dispatcher, and on request fingerprints what each step takes and gives."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch

from stillsame.backends.torch import private
from stillsame.backends.torch.arrays import view_of
from stillsame.backends.torch.rng.journal import Journal
from stillsame.backends.torch.rng.leftovers import Leftovers
from stillsame.backends.torch.rng.sites import PICKS, Sites
from stillsame.backends.torch.state import generators
from stillsame.core.capabilities.rng import Step
from stillsame.core.values import Array

_MOST_STEPS = 200_000
_DEEPEST_CONTAINER = 4


class Steps:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self.found: list[Step] = []
        self.in_operator = False
        """An operator written in Python is one step, whatever it calls."""

    def add(self, frame: FrameType, operator: str | None, given: int, result: object) -> None:
        if not self.in_operator and len(self.found) < _MOST_STEPS and (site := self._sites.of(frame)):
            self.found.append(Step(site, operator, given, fingerprint(result)))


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


class Operators(private.UncompiledMode):
    def __init__(
        self, journal: Journal, leftovers: Leftovers, steps: Steps | None, watching: Callable[[], bool]
    ) -> None:
        super().__init__()
        self._journal, self._steps, self._watching = journal, steps, watching
        self._leftovers = leftovers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._leftovers.use((*args, *kwargs.values()))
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
        journal, frame = self._journal, sys._getframe(1)
        own = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
        candidates = own or generators.torch_generators()
        site = journal.sites.of(frame) if journal.wants("draw", frame) else None
        for generator in candidates:
            journal.memory.keep(generator)
            if site:
                journal.steer(journal.origin("draw", generator, site), generator)
        states = [generators.fingerprint(generator) for generator in candidates]
        result = func(*args, **kwargs)
        for generator, before in zip(candidates, states, strict=True):
            if generators.fingerprint(generator) != before:  # fused attention has the tag at a rate of 0 too
                journal.draws += 1
                if site:
                    picks = private.operator_name(func).rstrip("_") in PICKS
                    unseeded = bool(own) and generators.is_blank(generator)
                    journal.note("draw", generator, site, before, picks=picks, unseeded=unseeded)
        return result
