"""An object that lives in a child process, so that a crash in native code ends only the child.

Both ends are ours, so what is unpickled here is only what the other end just pickled.
"""

from __future__ import annotations

import os
import pickle
import signal
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from stillsame.backends.remote.process import ChildProcess, _ending
from stillsame.errors import OutOfResources, StepFailed, UsageError, one_line, out_of_resources
from stillsame.worker import wire

_Packet = list[NDArray[np.uint8]]


class Crashed(StepFailed):
    """The child died. The next call starts another."""


class Hosted:
    """`build` makes the object in the child. It must pickle, and so must arguments and results.

    A `UsageError` there is one here, and any other exception a `StepFailed`. What the child prints is not
    shown. `name` is how messages speak of it, and `variables` are added to its environment.
    """

    def __init__(
        self, name: str, build: Callable[[], object], variables: Mapping[str, str] | None = None
    ) -> None:
        self._name, self._build, self._variables = name, build, variables or {}
        self._host: _Host | None = None
        self._started()

    def call(self, method: str, *arguments: object) -> Any:
        return _unpacked(self._started().exchange("running the model", _packed((method, arguments))))

    def close(self) -> None:
        if self._host is not None:
            self._host.close()

    def _started(self) -> _Host:
        if self._host is None or not self._host.close.alive:
            self._host = _Host(self._name, self._variables)
            try:
                self._host.exchange("loading the model", _packed(self._build))
            except BaseException:
                self.close()
                raise
        return self._host


class _Host(ChildProcess):
    def __init__(self, name: str, variables: Mapping[str, str]) -> None:
        self._name = name
        self._stderr: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._stderr.close)
        # It imports from where this process does, and not from the working folder besides.
        paths = list(map(str, sys.path))
        script = f"import sys; sys.path[:] = {paths!r}; import {__name__} as hosted; hosted.serve()"
        super().__init__([sys.executable, "-c", script], {**os.environ, **variables}, self._stderr)

    def _death(self, activity: str, code: int | None, crash_log: str) -> Exception:
        if hang := self._hang(activity, crash_log):
            return UsageError(f"{self._name} {hang}")
        if hasattr(signal, "SIGKILL") and code == -signal.SIGKILL:
            return OutOfResources(
                f"Memory ran out ({self._name} was killed while {activity}). "
                "Free some, or use a smaller batch."
            )
        self._stderr.seek(0)
        last = self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2][-200:]
        return Crashed(f"{self._name} {_ending(code)} while {activity}{last and ', after printing: ' + last}")


def _packed(value: object) -> _Packet:
    """Arrays travel beside the pickle, which saves two copies of each."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return [np.frombuffer(part, np.uint8) for part in (memoryview(body), *(b.raw() for b in buffers))]


def _unpacked(packet: _Packet) -> Any:
    return pickle.loads(packet[0].data, buffers=[part.data for part in packet[1:]])


def serve() -> None:
    """The child. Its first request builds the object."""
    crash_log, timeout = sys.argv[1:]
    held: list[object] = []

    def answer(packet: _Packet) -> tuple[str, object]:
        try:
            if not held:
                held.append(_unpacked(packet)())
                return "done", None
            method, arguments = _unpacked(packet)
            return "done", _packed(getattr(held[0], method)(*arguments))
        except Exception as error:  # the other end decides what it means
            if exhausted := out_of_resources(error):
                return "out of resources", str(exhausted)
            return ("mistake", str(error)) if isinstance(error, UsageError) else ("failed", one_line(error))

    wire.serve(answer, crash_log, float(timeout))
