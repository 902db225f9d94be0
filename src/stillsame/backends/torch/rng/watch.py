"""One watched call, with the workers that it starts. Its hooks and patches are gone when it returns."""

from __future__ import annotations

import copy
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing import active_children
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from stillsame.backends.torch import private
from stillsame.backends.torch.rng.draws import WATCHED_BUILTINS, BuiltinCalls, OperatorDraws, StepLog
from stillsame.backends.torch.rng.dropouts import Dropouts
from stillsame.backends.torch.rng.event_log import EventLog, GeneratorMemory
from stillsame.backends.torch.rng.patches import NumpyPolling, Patches
from stillsame.backends.torch.rng.sites import Sites, is_extension, is_users, package_of
from stillsame.backends.torch.state import generators
from stillsame.core.capabilities.rng import Event, RngOrigin
from stillsame.core.interrupts import uninterrupted

_READ_WITHOUT_AN_OPERATOR = ("tolist", "numpy", "data_ptr", "untyped_storage")


@dataclass(frozen=True)
class WatchOptions:
    """What a watch is to do. A worker process gets the same."""

    steered: frozenset[RngOrigin] = frozenset()
    salt: tuple[int, ...] = ()
    clock_starts: dict[str, float] = field(default_factory=dict)
    """Where a pinned clock starts."""
    steps: bool = False


class WatchedCall:
    current: WatchedCall | None = None
    """A forked worker inherits it, and must end it before it starts its own."""

    def __init__(
        self,
        options: WatchOptions,
        memory: GeneratorMemory,
        paths: Mapping[int, str],
        write: Callable[[Event], object],
        *,
        on_start: Callable[[Any], object] | None = None,
        worker: int = 0,
        spawned: bool = False,
    ) -> None:
        sites = Sites(sys._getframe(1), paths)
        event_log = EventLog(sites, memory, write, options.steered, options.salt, worker)
        self.polling, self.dropouts = NumpyPolling(event_log, spawned=spawned), Dropouts(event_log)
        self.steps = StepLog(sites) if options.steps else None
        self.compiled: dict[int, CodeType] = {}
        """The code that ran inside something compiled."""
        self._on_start, self._calls = on_start, BuiltinCalls(event_log)
        self._patches = Patches(event_log, self.polling, options.clock_starts)
        self._operators = OperatorDraws(event_log, self.dropouts.unused, self.steps, lambda: self._on)
        self._line: tuple[FrameType | None, int] = None, 0
        self._inside_compiled: FrameType | None = None
        self._on = self._ended = False
        self._sites, self._uncompiled = sites, ExitStack()
        self._compiler_seen = False

    @contextmanager
    def active(self) -> Iterator[None]:
        # A debugger's or a coverage tool's hooks rest meanwhile.
        hooks, outer = (sys.getprofile(), sys.gettrace()), WatchedCall.current
        WatchedCall.current = self
        with self._uncompiled, self._operators:
            try:
                self._resume()
                yield
            finally:
                self.end()
                WatchedCall.current = outer
                _reinstate(*hooks)

    def end(self) -> None:
        self._pause()
        self._ended, self._line = True, (None, 0)

    def _resume(self) -> None:
        if not self._ended:
            if not self._compiler_seen and private.compiler_is_loaded():  # the run itself may import it
                self._compiler_seen = True
                self._uncompiled.enter_context(private.without_compilation())
            self._patches.apply()
            self._on = True
            sys.settrace(self._entered)
            sys.setprofile(self._profiled)

    def _pause(self) -> None:
        sys.setprofile(None)
        self._on = False
        self._patches.revert()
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
            self.dropouts.unused.use([function.__self__])
        elif is_extension(function):
            self.dropouts.unused.use_all()
        elif _is_of_interest(frame, function) and not self._patches.busy:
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
            # What a library does on import is not the run's doing, and it must not keep a patch.
            self._pause()
            return self._importing
        if not is_users(frame) or self.polling.exhausted:
            return None
        self._patches.cover(frame.f_globals)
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
    return function.__name__ in WATCHED_BUILTINS and package_of(frame) != "stillsame"


def _reinstate(profile: Any, trace: Any) -> None:
    sys.settrace(trace)
    if hasattr(profile, "enable"):  # cProfile's hook is in C, and cannot be set from Python
        profile.enable()
    else:
        sys.setprofile(profile)


class WorkerWatches:
    """Carries a watch into the processes that a run starts, and their events back."""

    def __init__(self, options: WatchOptions, memory: GeneratorMemory, paths: Mapping[int, str]) -> None:
        self._options, self._memory, self._paths = options, memory, paths
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._logs: dict[Path, BaseProcess] = {}
        self.unwatched = False

    @uninterrupted
    def starting(self, process: object) -> None:
        if not isinstance(process, BaseProcess):
            return
        if (target := private.process_target(process)) is None:
            self.unwatched = True
            return
        self._folder = self._folder or tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        number = len(self._logs) + 1
        log = Path(self._folder.name, str(number))
        log.touch()
        self._logs[log] = process
        options = replace(self._options, steps=False)
        private.set_process_target(
            process, _WatchedTarget(target, options, number, log, self._memory, self._paths)
        )

    @uninterrupted
    def finish(self) -> list[Event]:
        """A worker that lives on finds its log gone, and ends its watch."""
        alive = active_children()
        events = [
            replace(e, outlives=process in alive) for log, process in self._logs.items() for e in _read(log)
        ]
        self._logs.clear()
        if self._folder is not None:
            self._folder.cleanup()
        for event in events:
            if event.act == "draw":
                self._memory.drawn_from.setdefault(event.origin, set()).add(event.generator)
        return events


def _read(log: Path) -> Iterator[Event]:
    # Only this run's workers write there. The last record of one that still runs may be cut short.
    with log.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(file)


@dataclass
class _WatchedTarget:
    target: Callable[..., Any]
    options: WatchOptions
    number: int
    log: Path
    memory: GeneratorMemory | None = None
    """Only a forked worker has this."""
    paths: Mapping[int, str] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WatchedTarget, (self.target, self.options, self.number, self.log)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if WatchedCall.current is not None:
            WatchedCall.current.end()
        memory = self.memory or GeneratorMemory(numpy=generators.all_of_numpy())
        watch = WatchedCall(
            self.options, memory, self.paths, self._write, worker=self.number, spawned=self.memory is None
        )
        with watch.active():
            return self.target(*args, **kwargs)

    def _write(self, event: Event) -> None:
        try:
            with os.fdopen(os.open(self.log, os.O_WRONLY | os.O_APPEND), "ab") as file:
                pickle.dump(event, file)
        except FileNotFoundError:
            if WatchedCall.current is not None:
                WatchedCall.current.end()
