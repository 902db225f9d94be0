"""Parses the header of a GGUF file, and trusts none of its numbers.

gguf.GGUFReader believes every count, and makes two arrays for each token of the vocabulary.
"""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from stillsame.backends.gguf import MAGIC, OLDER_FORMATS, import_gguf
from stillsame.core.limits import LARGEST_HEADER, MIB
from stillsame.errors import UsageError, one_line

# Gemma's tokens and merges, the most that we know of, are under 800,000.
MOST_STRINGS = 2_000_000
MOST_ENTRIES = 100_000

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_AGAIN = "Download or convert it again."


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """Outermost axis first, as in NumPy."""
    type: str
    start: int
    size: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    """Arrays of numbers are NumPy's."""
    entries: list[Entry]


def damaged(path: Path, problem: str) -> UsageError:
    return UsageError(f"{path} is a damaged GGUF file: {problem}. {_AGAIN}")


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return _Parser(path, file).header()
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({one_line(error, 120)}). Check the path.") from None


class _Parser:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file, self._size = path, file, path.stat().st_size
        self._at = self._strings = 0

    def header(self) -> Header:
        self._signature()
        tensors, keys = self._count("tensors"), self._count("settings")
        metadata: dict[str, Any] = {}
        for _ in range(keys):
            if (key := self._string()) in metadata:
                raise damaged(self._path, f"it gives {key[:80]!r} twice")
            metadata[key] = self._value(self._number("I"))
        entries = [self._entry() for _ in range(tensors)]
        return Header(metadata, self._placed(entries, metadata.get("general.alignment", 32)))

    def _signature(self) -> None:
        magic = self._bytes(4)
        if magic in OLDER_FORMATS:
            raise UsageError(f"{self._path} is in the GGML format that came before GGUF. Convert it again.")
        if magic != MAGIC:
            raise UsageError(f"{self._path} is not a GGUF file: it starts with {magic!r}. {_AGAIN}")
        version = self._number("I")
        if version in (2 << 24, 3 << 24):
            raise UsageError(f"{self._path} is big-endian. Convert a copy with gguf-convert-endian.")
        if version not in (2, 3):
            raise UsageError(f"{self._path} is GGUF version {version}, and only 2 and 3 are read. {_AGAIN}")

    def _count(self, what: str) -> int:
        if (number := int(self._number("Q"))) > MOST_ENTRIES:
            raise damaged(self._path, f"it claims {number:,} {what}, over the limit of {MOST_ENTRIES:,}")
        return number

    def _bytes(self, size: int) -> bytes:
        self._at += size
        if self._at > self._size:
            problem = f"its header reaches byte {self._at:,} of {self._size:,}, so it may be cut short"
            raise damaged(self._path, problem)
        if self._at > LARGEST_HEADER:
            raise damaged(self._path, f"its header is over the limit of {LARGEST_HEADER // MIB} MiB")
        return self._file.read(size)

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(code)))[0]

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            raise damaged(self._path, f"a setting has the unknown type {kind}")
        kind, length = self._number("I"), self._number("Q")
        if kind in _NUMBERS:
            dtype = np.dtype(f"<{_NUMBERS[kind]}")
            return np.frombuffer(self._bytes(length * dtype.itemsize), dtype)
        if kind != _STRING:
            raise damaged(self._path, f"a list has items of type {kind}, which llama.cpp does not read")
        self._strings += length
        if self._strings > MOST_STRINGS:
            problem = f"it claims {self._strings:,} strings, over the limit of {MOST_STRINGS:,}"
            raise damaged(self._path, problem)
        return [self._string() for _ in range(length)]

    def _entry(self) -> Entry:
        gguf = import_gguf()
        name, axes = self._string()[:200], self._number("I")
        if not 1 <= axes <= 4:
            raise damaged(self._path, f"the tensor {name!r} claims {axes:,} axes")
        shape = tuple(self._number("Q") for _ in range(axes))[::-1]
        number, offset = self._number("I"), self._number("Q")
        if number not in gguf.GGML_QUANT_SIZES:
            raise UsageError(
                f"The tensor {name!r} of {self._path} has type {number}, which the gguf package does not "
                "know. Upgrade gguf; if the file is for a fork of llama.cpp, it cannot be read."
            )
        kind = gguf.GGMLQuantizationType(number)
        values, size = gguf.GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % values:
            raise damaged(self._path, f"the tensor {name!r} cannot be {kind.name} of shape {list(shape)}")
        return Entry(name, shape, kind.name, offset, math.prod(shape) // values * size)

    def _placed(self, entries: list[Entry], alignment: object) -> list[Entry]:
        """With offsets from the start of the file, each in a stretch of its own."""
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise damaged(self._path, "its alignment is not a power of two")
        data, end = -(-self._at // alignment) * alignment, 0
        for entry in sorted(entries, key=lambda entry: entry.start):
            if entry.start < end or entry.start % alignment:
                raise damaged(self._path, f"the tensor {entry.name!r} overlaps another or is not aligned")
            end = entry.start + entry.size
        if entries and data + end > self._size:
            problem = (
                f"its tensors need {data + end:,} bytes and it has {self._size:,}, so it may be cut short"
            )
            raise damaged(self._path, problem)
        return [entry._replace(start=data + entry.start) for entry in entries]
