"""Makes SIGTERM and SIGHUP end the command as Ctrl-C does, so that its workers and temporary folders go."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from stillsame.backends.remote.lifetime import Watchdog

GRACE_SECONDS = 5
# Python runs no handler while native code is busy, but it does write the signal's number to a pipe at once.
_KILL_IF_LATE = """
parent, seconds, *numbers = map(int, sys.argv[1:])
signal.signal(signal.SIGALRM, lambda *_: os.getppid() == parent and os.kill(parent, signal.SIGKILL))
while received := os.read(0, 64):
    if set(received) & set(numbers):
        signal.alarm(seconds)
        numbers = []
"""


@contextmanager
def orderly_termination() -> Iterator[list[int]]:
    """Gives the list of the signals that arrive. It is for a process that the command has to itself."""
    received: list[int] = []
    if sys.platform == "win32":  # there, a process is ended with no signal
        yield received
        return
    # One that is ignored, as under nohup, stays so.
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:
            on_ctrl_c = signal.getsignal(signal.SIGINT)  # it knows to wait for a clean-up that is under way
            (on_ctrl_c if callable(on_ctrl_c) else signal.default_int_handler)(signal.SIGINT, frame)

    def restore() -> None:
        signal.set_wakeup_fd(-1)
        for number in numbers:
            if signal.getsignal(number) is interrupt:
                signal.signal(number, signal.SIG_DFL)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    watchdog = Watchdog(_KILL_IF_LATE, os.getpid(), GRACE_SECONDS, *map(int, numbers))
    os.set_blocking(watchdog.pipe.fileno(), False)
    signal.set_wakeup_fd(watchdog.pipe.fileno(), warn_on_full_buffer=False)
    # A pool ends its forked workers with SIGTERM, which must not be taken for one to the command.
    os.register_at_fork(after_in_child=restore)
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, numbers),
        after_in_parent=unblock,
        after_in_child=unblock,
    )
    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield received
    finally:
        if not received:  # otherwise the deadline also covers the user's threads and exit handlers
            restore()
            watchdog.stop()
