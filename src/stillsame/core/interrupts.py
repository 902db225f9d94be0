"""Makes Ctrl-C wait until nothing is half changed or half put back.

Python raises KeyboardInterrupt between any two steps, also in the middle of a clean-up. Ours are `with`
statements, so the stack shows whether one is being entered or left. Runs pay nothing for this.
"""

from __future__ import annotations

import _thread
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_RETRY_SECONDS = 0.01
# An entry that outlasts this many tries is doing real work, such as an export, and may be stopped.
_TRIES_AN_ENTRY = 25


@contextmanager
def orderly_interrupts() -> Iterator[None]:
    previous = signal.getsignal(signal.SIGINT)
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not (in_main_thread and callable(previous)) or (isinstance(previous, _Handler) and previous.active):
        yield
        return
    handler = _Handler(previous)
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    except KeyboardInterrupt:
        handler.raised = False
        raise
    finally:
        handler.remove()


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """For a short set-up or clean-up that is no `with` statement."""

    @functools.wraps(function)
    def _to_its_end(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    return _to_its_end


class _Handler:
    def __init__(self, previous: Callable[[int, FrameType | None], Any]) -> None:
        self._previous = previous
        self._lock = threading.Lock()
        self._waiting = self._retrying = self._ending = False
        self._tries: dict[FrameType, int] = {}
        self.active, self.raised = True, False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._waiting = self.active and self._must_wait(frame)
        if not self._waiting:
            try:
                self._previous(number, frame)
            except KeyboardInterrupt:
                self.raised = True
                raise
        elif not self._retrying:
            self._retrying = True
            _thread.start_new_thread(self._retry, ())  # `threading` takes locks that may be held just now

    def _must_wait(self, frame: FrameType | None) -> bool:
        entries = []
        while frame is not None and frame.f_back is not None:
            name, caller = frame.f_code.co_name, str(frame.f_back.f_globals.get("__name__"))
            ours = caller.startswith("stillsame.")
            if name == "_to_its_end" or (ours and name == "__exit__"):
                return True
            if ours and name in ("__enter__", "enter_context"):
                entries.append(frame)
            frame = frame.f_back
        if not entries:
            return False
        self._tries = {entry: self._tries.get(entry, 0) + 1 for entry in entries}
        return self._tries[entries[0]] <= _TRIES_AN_ENTRY

    def _retry(self) -> None:
        time.sleep(_RETRY_SECONDS)
        with self._lock:
            self._retrying = False
            if self._ending or not self._waiting:
                return
            if hasattr(signal, "pthread_kill"):  # a real signal also ends a wait, as for a worker
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            else:
                _thread.interrupt_main()

    def remove(self) -> None:
        with self._lock:
            self._ending = True
        present: object = signal.getsignal(signal.SIGINT)
        if present is self:  # one that the user's code has set stays
            signal.signal(signal.SIGINT, self._previous)
        self.active, self._tries = False, {}
        if self._waiting:
            self._previous(signal.SIGINT, None)
        if self.raised:  # a handler took it, or compiled code made an error of it: no verdict may follow
            raise KeyboardInterrupt from None
