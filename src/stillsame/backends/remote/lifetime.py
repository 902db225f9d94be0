"""Child processes that end when this one does, however it ends.

A killed process cleans nothing up, and a child that is busy in native code notices nothing. So a third, idle
process reads a pipe from this one, which the system closes in every case.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stillsame.core.interrupts import uninterrupted

# A scheduler signals every process of a job at once, and the watchdog has to be the last to go.
_PREAMBLE = """
import os, signal, sys
for name in ("SIGINT", "SIGTERM", "SIGHUP"):
    if hasattr(signal, name):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
"""
_END_THE_CHILD = """
os.read(0, 1)
try:
    if hasattr(os, "killpg"):
        os.killpg(int(sys.argv[1]), signal.SIGKILL)
    else:
        import subprocess
        subprocess.run(["taskkill", "/F", "/T", "/PID", sys.argv[1]])
finally:
    for file in sys.argv[2:]:
        os.remove(file)
"""


class Watchdog:
    """Runs `script`, whose standard input ends when this process does."""

    def __init__(self, script: str, *arguments: object) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-B", "-c", _PREAMBLE + script, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin
        self.pipe = self._process.stdin
        _WATCHDOGS.add(self)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self.pipe.close()


_WATCHDOGS: weakref.WeakSet[Watchdog] = weakref.WeakSet()


def _close_pipes() -> None:
    for watchdog in _WATCHDOGS:
        watchdog.pipe.close()


if hasattr(os, "register_at_fork"):  # a data loader's workers would hold them open
    os.register_at_fork(after_in_child=_close_pipes)


class TiedProcess(subprocess.Popen[bytes]):
    """It ends, with whatever it started, on `close` or with this process. Its `files` are then removed."""

    def __init__(self, command: Sequence[str | Path], files: Sequence[Path] = (), **options: Any) -> None:
        self._files, self._watchdog = files, None
        try:
            super().__init__(command, start_new_session=True, **options)
        except BaseException:
            self._remove_files()
            raise
        try:
            self._watchdog = Watchdog(_END_THE_CHILD, self.pid, *files)
        except BaseException:
            self.close()
            raise

    def kill_group(self) -> None:
        with suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(self.pid, signal.SIGKILL)
            else:
                self.kill()

    @uninterrupted
    def close(self) -> None:
        self.kill_group()
        if self._watchdog is not None:
            self._watchdog.stop()
        self.wait()
        for pipe in filter(None, (self.stdin, self.stdout, self.stderr)):
            with suppress(OSError):
                pipe.close()
        self._remove_files()

    def _remove_files(self) -> None:
        for file in self._files:
            with suppress(OSError):  # Windows refuses while any process has it open
                file.unlink()
