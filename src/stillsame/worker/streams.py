"""Standard streams that may be closed, or lose their reader, without failing the code that prints."""

from __future__ import annotations

import io
import os
import sys
from typing import Any


class _Output(io.BufferedWriter):
    """Not the raw file: after Ctrl-C in a Python method of that, the buffer would be written twice."""

    ignored: type[OSError]

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except self.ignored:
            _discard(self.fileno())
            return super().write(data)

    def flush(self) -> None:
        try:
            super().flush()
        except self.ignored:
            _discard(self.fileno())
            super().flush()


def _discard(descriptor: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    if nothing != descriptor:
        os.dup2(nothing, descriptor)
        os.close(nothing)
    os.set_inheritable(descriptor, True)


def protect_streams(stdout_ignores: type[OSError] = OSError) -> None:
    """After an error that a stream ignores, what is written to it is dropped."""
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:  # the next file to be opened would take its number, and get the prints
            _discard(descriptor)
    for descriptor, name, ignored in ((1, "stdout", stdout_ignores), (2, "stderr", OSError)):
        old = getattr(sys, name)
        if old is not getattr(sys, f"__{name}__") or (old is not None and old.isatty()):
            continue
        if old is not None:
            old.flush()
        output = _Output(io.FileIO(descriptor, "w", closefd=False))
        output.ignored = ignored
        new = io.TextIOWrapper(
            output, getattr(old, "encoding", "utf-8"), "backslashreplace", line_buffering=True
        )
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
