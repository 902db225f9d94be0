"""Starts a child process, talks to it under a timeout, and says what happened if it dies."""

from __future__ import annotations

import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from stillsame import worker
from stillsame.backends.remote.lifetime import TiedProcess
from stillsame.core.interrupts import uninterrupted
from stillsame.errors import (
    NotApplicable,
    NothingToCheck,
    OutOfResources,
    StepFailed,
    UsageError,
    one_line,
    raise_if_out_of_resources,
)
from stillsame.portable.nested import is_standard_file
from stillsame.worker import wire

TIMEOUT_VARIABLE = "STILLSAME_TIMEOUT"
_DEFAULT_TIMEOUT = 600.0
# The child times itself, which tells where it hung. This much later, it is ended from here.
_GRACE = 5.0
_WORKER = Path(worker.__file__).resolve().parent
_ERRORS = {
    "mistake": UsageError,
    "skipped": NotApplicable,
    "nothing to check": NothingToCheck,
    "failed": StepFailed,
    "out of resources": OutOfResources,
}
_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')


def find_interpreter(name: str | Path) -> Path:
    """From a path, a command's name or an environment's folder. Links stay: they make the environment."""
    given = os.path.expanduser(name)  # noqa: PTH111 (Path would turn ./python into a name to look up)
    path = Path(given)
    inside = (
        [path / part for part in ("bin/python", "Scripts/python.exe", "python.exe")] if path.is_dir() else []
    )
    found = next(filter(None, map(shutil.which, list(map(str, inside)) or [given])), None)
    if found is None:
        problem = "holds no Python" if inside else "cannot be run" if path.exists() else "was not found"
        raise UsageError(f"--python {name} {problem}. Give an interpreter, as in .venv/bin/python.")
    return Path(found).absolute()


class ChildProcess(ABC):
    """It runs `wire.serve`, whose crash log and timeout are added to the command."""

    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str], stderr: IO[bytes] | None = None
    ) -> None:
        self._timeout, self._late = _timeout(), False
        self._start(command, variables, stderr)
        with self._watched("starting"):
            self._await_greeting()

    @abstractmethod
    def _death(self, activity: str, code: int | None, crash_log: str) -> Exception:
        """What to raise when the child ends, or is ended, without an answer."""

    @uninterrupted
    def _start(self, command: Sequence[str], variables: Mapping[str, str], stderr: IO[bytes] | None) -> None:
        descriptor, name = tempfile.mkstemp(prefix="stillsame-")
        os.close(descriptor)
        self._crash_log = Path(name)
        self._child = TiedProcess(
            [*command, name, str(self._timeout)],
            [self._crash_log],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=variables,
        )
        self.close = weakref.finalize(self, self._child.close)

    def _await_greeting(self) -> None:
        assert self._child.stdout
        for line in self._child.stdout:
            if line == wire.GREETING:
                return
            if line.strip():  # a wrapper script or sitecustomize has printed
                sys.stderr.write(line.decode(errors="replace"))
        raise EOFError

    def exchange(self, activity: str, request: object) -> Any:
        """The child answers with an outcome and a value. Any outcome but "done" is raised."""
        assert self._child.stdin and self._child.stdout
        with self._watched(activity):
            wire.send(self._child.stdin, request)
            outcome, answer = wire.receive(self._child.stdout)
        if outcome != "done":
            raise _ERRORS[outcome](answer)
        return answer

    @contextmanager
    def _watched(self, activity: str) -> Iterator[None]:
        timer = threading.Timer(self._timeout + _GRACE, self._give_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        except (EOFError, OSError, ValueError):
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(_GRACE)
            crash_log = self._crash_log.read_text(errors="replace") if self._crash_log.exists() else ""
            error = self._death(activity, self._child.returncode, crash_log)
            self.close()
            raise error from None
        except BaseException:  # after a Ctrl-C, half a message may be left in the pipe
            self.close()
            raise
        finally:
            timer.cancel()

    def _give_up(self) -> None:
        self._late = True
        self._child.kill_group()

    def _hang(self, activity: str, crash_log: str) -> str | None:
        """Completes the child's name, if it ran out of time."""
        if not (self._late or crash_log.startswith("Timeout")):  # as faulthandler writes it
            return None
        return (
            f"gave no answer for {self._timeout:g} seconds while {activity}, and was ended."
            f"{_place(crash_log)} If it is only slow, set {TIMEOUT_VARIABLE} to more seconds."
        )


class WorkerProcess(ChildProcess):
    """The worker, in the interpreter that --python names."""

    def __init__(self, python: str | Path) -> None:
        self.python = find_interpreter(python)
        self.dropped: list[int] = []
        """What the worker need hold no longer. It goes with the next request."""
        # Through the environment, so that the model's own child processes write no .pyc either.
        variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
        variables.pop("PYTHONHOME", None)
        try:
            super().__init__([str(self.python), "-B", str(_WORKER / "boot.py")], variables)
        except OSError as error:
            raise_if_out_of_resources(error)
            raise UsageError(
                f"--python {self.python} cannot be run ({one_line(error)}). Check the path."
            ) from None

    def ask(self, activity: str, step: str, runner: dict[str, Any] | None, arguments: dict[str, Any]) -> Any:
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        request = {"step": step, "runner": runner, "arguments": arguments, "dropped": dropped}
        return self.exchange(activity, request)

    def _death(self, activity: str, code: int | None, crash_log: str) -> UsageError:
        who, how = f"The model's process ({self.python})", _ending(code)
        if crash_log.startswith("unfit: "):
            return UsageError(f"--python {self.python} {crash_log.removeprefix('unfit: ')}")
        if hang := self._hang(activity, crash_log):
            return UsageError(f"{who} {hang}")
        if activity == "starting":
            return UsageError(
                f"--python {self.python} {how} before it took a step. Check that it is a working Python."
            )
        return UsageError(
            f"{who} {how} while {activity}.{_place(crash_log)} "
            "See whether that happens without stillsame; --checks can leave out the check that does it."
        )


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT)
    with suppress(ValueError):
        if math.isfinite(seconds := float(text)) and seconds > 0:
            return min(seconds, 2e6)  # the most that every platform's timers take
    raise UsageError(f"{TIMEOUT_VARIABLE} is {text!r}. Give a number of seconds, such as 3600.")


def _ending(code: int | None) -> str:
    if code is None:
        return "stopped answering"
    if code >= 0:
        return f"exited with code {code}"
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    return f"was ended by {name}" + (", as when memory runs out," if name == "SIGKILL" else "")


def _place(stacks: str) -> str:
    """The innermost line, the user's own if any, of the thread that serves us."""
    serving = next((stack for stack in stacks.split("\n\n") if str(_WORKER) in stack), "")
    frames = [
        f
        for f in _FRAME.findall(serving)
        if not f[0].startswith((f"{_WORKER.parent}{os.sep}", "<")) and not is_standard_file(f[0])
    ]
    own = [frame for frame in frames if "-packages" not in frame[0] and "/lib/python" not in frame[0]]
    return " It was at {}:{}, in {}.".format(*(own or frames)[0]) if frames else ""
