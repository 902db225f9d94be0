"""Lets one public call run at a time: each seeds the global generators and sets process-wide switches."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from stillsame.errors import UsageError

_POLL_SECONDS = 0.1
# For how long the user's code may wait on a thread, in the running call, before that counts as a deadlock.
DEADLOCK_SECONDS = 10.0
# Not every wait can be recognised, so a long one is at least announced.
NOTICE_SECONDS = 60.0

_REMEDY = "If your model or function makes this call, make it in the thread that runs that code."


class _CallLock:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._holder: threading.Thread | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        if self._holder is threading.current_thread():
            yield
            return
        lock = self._lock
        try:
            self._acquire()
            self._holder = threading.current_thread()
            yield
        finally:
            if self._holder is threading.current_thread():
                self._holder = None
            with suppress(RuntimeError):  # the wait was cut short, so it is not ours
                lock.release()

    def _acquire(self) -> None:
        start = since = time.monotonic()
        wait, told = None, False
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            if (holder := self._holder) is None:
                continue
            earlier, wait, now = wait, _wait_in_users_code(holder), time.monotonic()
            if wait is None or wait is not earlier:
                since = now
            elif now - since > DEADLOCK_SECONDS:
                raise UsageError(
                    f"stillsame runs one call at a time, and the call in thread {holder.name} has been "
                    f"waiting for another thread for {DEADLOCK_SECONDS:g} seconds, probably this one. "
                    + _REMEDY
                )
            if not told and now - start > NOTICE_SECONDS:
                told = True  # not a warning, since the running call may be filtering those
                notice = f"stillsame is waiting for its call in thread {holder.name} to end. {_REMEDY}"
                print(notice, file=sys.stderr)


def _wait_in_users_code(thread: threading.Thread) -> FrameType | None:
    """The frame of a `join`, or of a wait for a future, an event or a queue, unless it is one of ours."""
    innermost = frame = sys._current_frames().get(thread.ident or 0)
    if frame is None or _package_of(frame) != "threading":
        return None
    while frame is not None and _package_of(frame) in sys.stdlib_module_names:
        frame = frame.f_back
    return None if frame is None or _package_of(frame) == "stillsame" else innermost


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


_LOCK = _CallLock()
one_call_at_a_time = _LOCK.held
if hasattr(os, "register_at_fork"):  # the thread that holds it does not exist in a forked process
    os.register_at_fork(after_in_child=_LOCK.reset)
