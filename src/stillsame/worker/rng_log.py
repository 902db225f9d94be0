"""Sees draws by looking at every known generator after each line of the user's code, and around each layer.

Old libraries have no dispatcher to hook, but every one of them changes a state when it draws.
"""

from __future__ import annotations

import inspect
import math
import os
import random
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

from ..portable import generators
from ..portable.framework import Framework
from ..portable.generators import seed_all
from ..portable.rates import rate_as_dropout, rates_in
from ..portable.values import LeafCopier, Tree, same_tree
from . import sources
from .snapshot import WorkerSnapshot, patched

# A loop may draw millions of times, and its first draws tell as much.
_MOST_FROM_A_LINE = 64
# Some seconds' worth. Past it the run goes on at full speed, and is looked at only around layers.
_MOST_LINES = 50_000
_ACTS = {"seed": "seed", "manual_seed": "seed", "setstate": "restore", "set_state": "restore"}


@dataclass
class DrawHistory:
    """What the runs of one watcher share."""

    held: list[Any]
    """The generators that were there before the first run."""
    drawn_from: dict[tuple[Any, ...], dict[int, Any]] = field(default_factory=dict)


class DrawLog:
    def __init__(
        self, framework: Framework, history: DrawHistory, steered: list[Any], salt: tuple[int, int]
    ) -> None:
        self.events: list[dict[str, Any]] = []
        self.draws = 0
        self.layers: list[tuple[str, Any]] = []
        """Those that are running, innermost last."""
        self._framework, self._history, self.salt = framework, history, salt
        self._steered = set(map(tuple, steered))
        self._shared = [random.seed.__self__, np.random.mtrand._rand, *framework.global_generators()]  # type: ignore[attr-defined]
        self._known: dict[int, tuple[Any, int]] = {}
        self._counts: Counter[Any] = Counter()
        self._scanned: set[int] = set()
        self._line: tuple[FrameType, int] | None = None
        self._lines = 0

    def start(self) -> None:
        """Whatever changes from now on is a draw."""
        history = self._history
        for origin in sorted(self._steered):  # a draw cannot be intercepted, so it is steered in advance
            for generator in history.drawn_from.get(origin, {}).values():
                self._steer(origin, generator)
        for generator in (*self._shared, *history.held):
            self._adopt(generator)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.start()
        with ExitStack() as stack:
            numpy = self._shared[1]
            setters = [
                (np.random, "seed", numpy),
                (np.random, "set_state", numpy),
                *self._framework.seeders(),
            ]
            for holder, name, generator in setters:
                stack.enter_context(patched(holder, name, self._setter(name, generator)))
            stack.enter_context(patched(np.random, "RandomState", self._noting_class(np.random.RandomState)))
            if hasattr(np.random, "default_rng"):
                stack.enter_context(patched(np.random, "default_rng", self._noting(np.random.default_rng)))
            stack.callback(sys.settrace, sys.gettrace())
            stack.callback(sys.setprofile, sys.getprofile())
            sys.settrace(self._entered)
            sys.setprofile(self._profiled)
            yield
        self.look()

    def site(self) -> dict[str, Any]:
        """In a model of stock layers alone, the innermost of them takes the place of the user's function."""
        path, module = self.layers[-1] if self.layers else (None, None)
        forward: Any = getattr(self._framework.forward(module), "__code__", None)
        if self._line is not None:
            code, line, owner = self._line[0].f_code, self._line[1], self._line[0].f_locals.get("self")
        else:
            code, line, owner = forward, getattr(forward, "co_firstlineno", 0), module
        name = getattr(code, "co_name", "forward")
        return {
            "function": name if owner is None else f"{type(owner).__name__}.{name}",
            "file": os.path.basename(getattr(code, "co_filename", self._framework.name)),
            "line": line,
            "layer_type": None if module is None else self._framework.layer_type(module),
            "module": path,
            "in_dropout": module is not None and own_rate(self._framework, module) is not None,
        }

    def look(self) -> None:
        """Whatever changed since the last look is this line's doing."""
        for generator, before in list(self._known.values()):
            after = generators.fingerprint(generator)
            if after != before:
                self.draws += 1
                self._note("draw", generator, before)

    def hidden_draw(self, state: int) -> None:
        """From a generator inside a kernel, whose state shows only in what it gave."""
        event = {"act": "draw", "library": self._framework.title, "site": self.site(), "shared": False}
        self.events.append({**event, "generator": id(self.layers[-1][1]), "before": state})

    def steers_hidden_draw(self) -> bool:
        site = self.site()
        return ("draw", self._framework.title, False, site["function"], site["file"]) in self._steered

    def _adopt(self, generator: Any) -> None:
        self._known[id(generator)] = generator, generators.fingerprint(generator)

    def _steer(self, origin: tuple[Any, ...], generator: Any) -> None:
        self._counts[origin] += 1
        generators.reseed(generator, zlib.crc32(repr((self.salt, origin, self._counts[origin])).encode()))

    def _note(self, act: str, generator: Any, before: int, *, unseeded: bool = False) -> None:
        site, shared = self.site(), any(generator is other for other in self._shared)
        library = generators.library_of(self._framework, generator)
        origin = (act, library, shared, site["function"], site["file"])
        if act == "draw" and (shared or any(generator is other for other in self._history.held)):
            self._history.drawn_from.setdefault(origin, {})[id(generator)] = generator
        elif origin in self._steered and act != "draw":
            self._steer(origin, generator)
        self._adopt(generator)
        place = (act, site["file"], site["line"], site["module"])
        self._counts[place] += 1
        if self._counts[place] <= _MOST_FROM_A_LINE:
            states = {"generator": id(generator), "before": before, "after": self._known[id(generator)][1]}
            self.events.append(
                {
                    "act": act,
                    "library": library,
                    "site": site,
                    "shared": shared,
                    "unseeded": unseeded,
                    **states,
                }
            )

    def _was_set(self, act: str, generator: Any, *, unseeded: bool = False) -> None:
        self._note(act, generator, self._known.get(id(generator), (None, 0))[1], unseeded=unseeded)

    def _setter(self, name: str, generator: Any) -> Callable[..., None]:
        def set_it(*args: Any, **kwargs: Any) -> None:
            self.look()
            getattr(generator, name)(*args, **kwargs)
            self._was_set(_ACTS[name], generator, unseeded=_all_none(args, kwargs))

        return set_it

    def _noting(self, make: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            made = make(*args, **kwargs)
            if id(made) not in self._known:
                self._was_set("seed", made, unseeded=_all_none(args, kwargs))
            return made

        return noted

    def _noting_class(self, real: type) -> Any:
        """It must still serve in `isinstance`."""
        make = self._noting(real)
        methods = {
            "__call__": lambda _, *a, **k: make(*a, **k),
            "__instancecheck__": lambda _, x: isinstance(x, real),
        }
        return type("Noting", (type,), methods)(real.__name__, (), {})

    def _profiled(self, frame: FrameType, event: str, function: Any) -> None:
        """Python's and torch's generators are seeded by methods in C, which this hook does see."""
        if (
            not event.startswith("c_")
            or function.__name__ not in _ACTS
            or sources.is_ours(frame.f_code.co_filename)
        ):
            return
        generator = function.__self__
        if generators.is_generator(self._framework, generator) and self._line is not None:
            if event == "c_call":
                self.look()
            elif event == "c_return":
                given = frame.f_locals.get("a", 0) if isinstance(generator, random.Random) else None
                self._was_set(
                    _ACTS[function.__name__],
                    generator,
                    unseeded=function.__name__ == "seed" and given is None,
                )

    def _entered(self, frame: FrameType, event: str, argument: Any) -> Any:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if (
            self._lines > _MOST_LINES
            or package == "numpy"
            or not sources.is_users(self._framework, frame.f_code.co_filename)
        ):
            return None
        if id(frame.f_globals) not in self._scanned:
            self._scanned.add(id(frame.f_globals))
            for value in list(frame.f_globals.values()):
                if generators.is_generator(self._framework, value) and id(value) not in self._known:
                    self._history.held.append(value)
                    self._adopt(value)
        self.look()
        outer = self._line

        def traced(frame: FrameType, event: str, argument: Any) -> Any:
            self._lines += 1
            if self._lines <= _MOST_LINES or event == "return":
                self.look()
            self._line = outer if event == "return" else (frame, frame.f_lineno)
            return traced

        return traced


def _all_none(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return all(value is None for value in (*args, *kwargs.values()))


_RATE = re.compile(r"(\w*_)?(dropout|p_?drop|drop_(p|prob|rate|path))(_(p|prob|rate))?")
# With this many drops due, tries that all agree by chance come once in 10^8.
_DROPS_DUE = 20
_FEWEST_TRIES, _MOST_TRIES = 3, 64


def own_rate(framework: Framework, module: Any) -> tuple[str, float] | None:
    """For a layer that is a dropout and nothing else."""
    return rate_as_dropout(module, framework.attributes(module), _RATE)


def rate_of(framework: Framework, module: Any) -> tuple[str, float] | None:
    """Also for a layer whose forward reads a rate. Many keep one only to hand it to their parts."""
    names = getattr(getattr(inspect.unwrap(framework.forward(module)), "__code__", None), "co_names", ())
    recurrent = framework.stacked_layers(module) is not None
    read = (rate for rate in rates_in(framework.attributes(module), _RATE) if recurrent or rate[0] in names)
    return own_rate(framework, module) or next(read, None)


def tried_out(framework: Framework, module: Any, rate: float, call: Callable[[], Any]) -> str:
    """Where one call's numbers come from: "global", "own", "nowhere", or "unknown" if too few could tell."""
    before = WorkerSnapshot(framework, module)

    def under(seed: int) -> Tree:
        seed_all([framework], seed)
        result = LeafCopier(framework).tree(call())
        before.restore()
        return result

    first = under(0)
    values = max((np.count_nonzero(data) for kind, data, _ in first.values() if kind == "array"), default=0)
    tries = max(_FEWEST_TRIES, math.ceil(_DROPS_DUE / (min(rate, 1 - rate) * values))) if values else math.inf
    seeds = range(1, int(min(tries, _MOST_TRIES)))
    if not all(same_tree(first, under(0)) for _ in seeds):
        return "own"
    if not all(same_tree(first, under(seed)) for seed in seeds):
        return "global"
    return "nowhere" if tries <= _MOST_TRIES else "unknown"
