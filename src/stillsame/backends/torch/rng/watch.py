"""One watched call. Its hooks and stand-ins are gone when it returns."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from stillsame.backends.torch import private
from stillsame.backends.torch.rng import calls
from stillsame.backends.torch.rng.dropouts import Dropouts
from stillsame.backends.torch.rng.journal import Journal, Memory
from stillsame.backends.torch.rng.operators import Operators, Steps
from stillsame.backends.torch.rng.patches import StandIns
from stillsame.backends.torch.rng.polling import Polling
from stillsame.backends.torch.rng.sites import Sites, is_extension, is_users, package_of
from stillsame.core.capabilities.rng import Event, Origin

_READ_WITHOUT_AN_OPERATOR = ("tolist", "numpy", "data_ptr", "untyped_storage")


@dataclass(frozen=True)
class Orders:
    """What a watch is to do. A worker process gets the same."""

    steered: frozenset[Origin] = frozenset()
    salt: tuple[int, ...] = ()
    readings: dict[str, float] = field(default_factory=dict)
    """Where a pinned clock starts."""
    steps: bool = False


class Watch:
    current: Watch | None = None
    """A forked worker inherits it, and must end it before it starts its own."""

    def __init__(
        self,
        orders: Orders,
        memory: Memory,
        paths: Mapping[int, str],
        write: Callable[[Event], object],
        *,
        on_start: Callable[[Any], object] | None = None,
        worker: int = 0,
        spawned: bool = False,
    ) -> None:
        sites = Sites(sys._getframe(1), paths)
        journal = Journal(sites, memory, write, orders.steered, orders.salt, worker)
        self.polling, self.dropouts = Polling(journal, spawned=spawned), Dropouts(journal)
        self.steps = Steps(sites) if orders.steps else None
        self.compiled: dict[int, CodeType] = {}
        """The code that ran inside something compiled."""
        self._on_start, self._calls = on_start, calls.Calls(journal)
        self._stand_ins = StandIns(journal, self.polling, orders.readings)
        self._operators = Operators(journal, self.dropouts.leftovers, self.steps, lambda: self._on)
        self._line: tuple[FrameType | None, int] = None, 0
        self._inside_compiled: FrameType | None = None
        self._on = self._ended = False
        self._sites, self._uncompiled = sites, ExitStack()
        self._compiler_seen = False

    @contextmanager
    def active(self) -> Iterator[None]:
        # A debugger's or a coverage tool's hooks rest meanwhile.
        hooks, outer = (sys.getprofile(), sys.gettrace()), Watch.current
        Watch.current = self
        with self._uncompiled, self._operators:
            try:
                self._resume()
                yield
            finally:
                self.end()
                Watch.current = outer
                _reinstate(*hooks)

    def end(self) -> None:
        self._pause()
        self._ended, self._line = True, (None, 0)

    def _resume(self) -> None:
        if not self._ended:
            if not self._compiler_seen and private.compiler_is_loaded():  # the run itself may import it
                self._compiler_seen = True
                self._uncompiled.enter_context(private.without_compilation())
            self._stand_ins.put_on()
            self._on = True
            sys.settrace(self._entered)
            sys.setprofile(self._profiled)

    def _pause(self) -> None:
        sys.setprofile(None)
        self._on = False
        self._stand_ins.take_off()
        if not self._ended:
            self.polling.look(*self._line)

    def _profiled(self, frame: FrameType, event: str, argument: Any) -> None:
        if frame.f_globals.get("__package__") == __package__:
            return  # the watch's own work
        if event == "call":
            self._called(frame)
        elif event == "return":
            self.dropouts.leave(frame, argument)
            if frame.f_code is copy.deepcopy.__code__ and frame.f_back and is_users(frame.f_back):
                self.polling.copied(argument, frame)
            if frame is self._inside_compiled:
                self._inside_compiled = None
            if self.steps is not None and is_users(frame):
                self.steps.add(frame, None, 0, argument)
        elif event == "c_call":
            self._called_into_c(frame, argument)
        elif event == "c_return" and _is_of_interest(frame, argument):
            self._calls.returned(argument, frame)

    def _called_into_c(self, frame: FrameType, function: Any) -> None:
        if function.__name__ in _READ_WITHOUT_AN_OPERATOR:
            self.dropouts.leftovers.use([function.__self__])
        elif is_extension(function):
            self.dropouts.leftovers.use_all()
        elif _is_of_interest(frame, function) and not self._stand_ins.busy:
            self._calls.starts(function, frame)

    def _called(self, frame: FrameType) -> None:
        self.dropouts.enter(frame)
        if self._inside_compiled is not None:
            if is_users(frame) or private.is_compilers_entry(frame):
                self.compiled[id(frame.f_code)] = frame.f_code
        elif private.is_compiled_call(frame):
            self._inside_compiled = frame
        if self._on_start and frame.f_code.co_name == "start" and package_of(frame) == "multiprocessing":
            self._on_start(frame.f_locals.get("self"))

    def _entered(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._on:
            return None
        if frame.f_code.co_name == "_find_and_load":
            # What a library does on import is not the run's doing, and it must not keep a stand-in.
            self._pause()
            return self._importing
        if not is_users(frame) or self.polling.exhausted:
            return None
        self._stand_ins.cover(frame.f_globals)
        return self._traced(frame, event, argument)

    def _importing(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return" and not self._ended:
            self.polling.look(None, 0)
            self._resume()
        return self._importing

    def _traced(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._on or self.polling.exhausted:
            self._line = None, 0
            return None
        self.polling.look(*self._line)
        following = self._sites.users_frame(frame.f_back) if event == "return" else frame
        self._line = following, (following and following.f_lineno) or 0
        return self._traced


def _is_of_interest(frame: FrameType, function: Any) -> bool:
    return function.__name__ in calls.NAMES and package_of(frame) != "stillsame"


def _reinstate(profile: Any, trace: Any) -> None:
    sys.settrace(trace)
    if hasattr(profile, "enable"):  # cProfile's hook is in C, and cannot be set from Python
        profile.enable()
    else:
        sys.setprofile(profile)
