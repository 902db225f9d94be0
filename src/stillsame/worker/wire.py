"""Messages between the two processes: a line that lists the arrays, their raw bytes, and a line of JSON."""

from __future__ import annotations

import json
from typing import IO, Any

import numpy as np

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
