"""Starts the worker, talks to it, and says what happened if it dies."""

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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stillsame import worker
from stillsame.core.interrupts import uninterrupted
from stillsame.errors import NotApplicable, StepFailed, UsageError, one_line, raise_if_out_of_resources
from stillsame.portable.nested import is_standard_file
from stillsame.worker import wire

TIMEOUT_VARIABLE = "STILLSAME_TIMEOUT"
_DEFAULT_TIMEOUT = 600.0
# The worker times itself, which tells where it hung. This much later, it is ended from here.
_GRACE = 5.0
_WORKER = Path(worker.__file__).resolve().parent
_ERRORS = {"mistake": UsageError, "skipped": NotApplicable, "failed": StepFailed}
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


class Process:
    def __init__(self, python: str | Path) -> None:
        self.python = find_interpreter(python)
        self.dropped: list[int] = []
        """What the worker need hold no longer. It goes with the next request."""
        self._timeout, self._late = _timeout(), False
        self._start()
        with self._watched("starting"):
            self._await_greeting()

    @uninterrupted
    def _start(self) -> None:
        descriptor, name = tempfile.mkstemp(prefix="stillsame-")
        os.close(descriptor)
        self._last_words = Path(name)
        # Through the environment, so that the model's own child processes write no .pyc either.
        variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
        variables.pop("PYTHONHOME", None)
        command = [str(self.python), "-B", str(_WORKER / "boot.py"), name, str(self._timeout)]
        try:
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables, start_new_session=True
            )
        except OSError as error:
            self._last_words.unlink()
            raise UsageError(
                f"--python {self.python} cannot be run ({one_line(error)}). Check the path."
            ) from None
        self.close = weakref.finalize(self, _close, self._child, self._last_words)

    def _await_greeting(self) -> None:
        assert self._child.stdout
        for line in self._child.stdout:
            if line == wire.GREETING:
                return
            if line.strip():  # a wrapper script or sitecustomize has printed
                sys.stderr.write(line.decode(errors="replace"))
        raise EOFError

    def ask(self, activity: str, step: str, runner: dict[str, Any] | None, arguments: dict[str, Any]) -> Any:
        assert self._child.stdin and self._child.stdout
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        with self._watched(activity):
            request = {"step": step, "runner": runner, "arguments": arguments, "dropped": dropped}
            wire.send(self._child.stdin, request)
            outcome, answer = wire.receive(self._child.stdout)
        if outcome != "done":
            raise_if_out_of_resources(error := _ERRORS[outcome](answer))
            raise error
        return answer

    @contextmanager
    def _watched(self, activity: str) -> Iterator[None]:
        timer = threading.Timer(self._timeout + _GRACE, self._give_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        except (EOFError, OSError, ValueError):
            message = self._obituary(activity)
            self.close()
            raise UsageError(message) from None
        except BaseException:  # after a Ctrl-C, half a message may be left in the pipe
            self.close()
            raise
        finally:
            timer.cancel()

    def _give_up(self) -> None:
        self._late = True
        _kill(self._child)

    def _obituary(self, activity: str) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_GRACE)
        words = self._last_words.read_text(errors="replace") if self._last_words.exists() else ""
        if words.startswith("unfit: "):
            return f"--python {self.python} {words.removeprefix('unfit: ')}"
        who, place = f"The model's process ({self.python})", _place(words)
        if self._late or words.startswith("Timeout"):
            return (
                f"{who} gave no answer for {self._timeout:g} seconds while {activity}, and was ended.{place} "
                f"If it is only slow, set {TIMEOUT_VARIABLE} to more seconds."
            )
        how = _ending(self._child.returncode)
        if activity == "starting":
            return f"--python {self.python} {how} before it took a step. Check that it is a working Python."
        return (
            f"{who} {how} while {activity}.{place} "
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
        if not f[0].startswith((str(_WORKER), "<")) and not is_standard_file(f[0])
    ]
    own = [frame for frame in frames if "-packages" not in frame[0] and "/lib/python" not in frame[0]]
    return " It was at {}:{}, in {}.".format(*(own or frames)[0]) if frames else ""


def _kill(child: subprocess.Popen[bytes]) -> None:
    """With whatever it started: the worker leads a process group of its own."""
    with suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(child.pid, signal.SIGKILL)
        else:
            child.kill()


@uninterrupted
def _close(child: subprocess.Popen[bytes], last_words: Path) -> None:
    _kill(child)
    child.wait()
    for pipe in filter(None, (child.stdin, child.stdout)):
        with suppress(OSError):
            pipe.close()
    last_words.unlink(missing_ok=True)
