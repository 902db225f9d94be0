"""Messages between two processes, and the loop in which the child answers them.

A message is a line that lists the arrays, their raw bytes, and a line of JSON.
"""

from __future__ import annotations

import faulthandler
import json
import os
import sys
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from .streams import protect_streams

GREETING = b"stillsame worker ready\n"
_ARRAY = "$array"
_NUMBERS = "biufc"


def send(stream: IO[bytes], message: Any) -> None:
    """An array that stands in several places travels once."""
    numbers: dict[int, int] = {}
    arrays: list[Any] = []

    def reference(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype.kind not in _NUMBERS:
            raise TypeError(f"a {type(value).__name__} cannot be sent")
        if id(value) not in numbers:
            numbers[id(value)] = len(arrays)
            arrays.append(value)
        return {_ARRAY: numbers[id(value)]}

    body = json.dumps(message, default=reference)
    stream.write(json.dumps([[array.dtype.str, array.shape] for array in arrays]).encode() + b"\n")
    for array in arrays:
        stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    stream.write(body.encode() + b"\n")
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Raises EOFError if the other end has gone, and ValueError for what is no message."""
    arrays = [_array(stream, np.dtype(dtype), shape) for dtype, shape in json.loads(_line(stream))]
    return json.loads(
        _line(stream), object_hook=lambda node: arrays[node[_ARRAY]] if _ARRAY in node else node
    )


def serve(answer: Callable[[Any], Any], crash_log: str, timeout: float) -> None:
    """Until the pipe closes. A crash, or an answer that outlasts `timeout`, logs its Python stack."""
    protect_streams()
    requests, answers = _private_pipes()
    with open(crash_log, "w") as log:
        faulthandler.enable(log)
        answers.write(b"\n" + GREETING)
        answers.flush()
        while True:
            try:
                request = receive(requests)
            except EOFError:
                os._exit(0)  # not through the user's threads and exit handlers, which may never end
            faulthandler.dump_traceback_later(timeout, file=log, exit=True)
            reply = answer(request)
            faulthandler.cancel_dump_traceback_later()
            for stream in (sys.__stdout__, sys.__stderr__):
                if stream is not None and not stream.closed:
                    stream.flush()
            send(answers, reply)


def _private_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """The user's prints go to standard error, and `input()` meets the end of the file."""
    pipes = os.dup(0), os.dup(1)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(2, 1)
    if hasattr(os, "register_at_fork"):  # a data loader's workers would keep the pipes open after a crash
        os.register_at_fork(after_in_child=lambda: [os.dup2(nothing, pipe) for pipe in pipes])
    return os.fdopen(pipes[0], "rb"), os.fdopen(pipes[1], "wb")


def _line(stream: IO[bytes]) -> bytes:
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return line


def _array(stream: Any, dtype: Any, shape: list[int]) -> Any:
    if dtype.kind not in _NUMBERS:  # raw bytes must never be taken for Python objects
        raise ValueError(f"an array of {dtype}")
    array = np.empty(shape, dtype)
    if stream.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
        raise EOFError
    return array
