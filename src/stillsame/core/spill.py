"""Copies of recorded arrays. Past a budget they lie in nameless temporary files, and are read from there."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]

IN_MEMORY = 2**26
SMALLEST_SPILLED = 2**16
_SMALLEST_FILE = 2**26
# A page that was read counts as the process's memory until it is handed back.
_MOST_READ = 2**24
_MOST_UNTRIMMED = 2**27


class _File(mmap.mmap):
    """It lasts as long as any array in it."""

    writer: Any
    used: int
    owner: int


def _new_file(size: int) -> _File:
    writer = tempfile.TemporaryFile(buffering=0, prefix="stillsame-")  # noqa: SIM115
    try:
        writer.truncate(size)
        file = _File(writer.fileno(), size)
    except BaseException:
        writer.close()
        raise
    file.writer, file.used, file.owner = writer, 0, os.getpid()
    weakref.finalize(file, writer.close)
    return file


def trim_heap() -> None:
    """Small records lie between freed activations, so glibc's heap would grow with every layer."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class _Store:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._in_memory = self._read = self._handled = 0
        self._known: weakref.WeakValueDictionary[bytes, _Bytes] = weakref.WeakValueDictionary()
        self._files: list[weakref.ref[_File]] = []

    def kept(self, data: NDArray[Any]) -> NDArray[Any]:
        if data.nbytes < SMALLEST_SPILLED:
            return data.copy()
        self.note_handled(data.nbytes)
        flat = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        # Most of what a run records, another layer or an earlier run has recorded too.
        digest = xxhash.xxh3_128_digest(flat.data)
        if (copy := self._known.get(digest)) is None:
            copy = self._known[digest] = self._copied(flat)
        return copy.view(data.dtype).reshape(data.shape)

    def note_handled(self, size: int) -> None:
        self._handled += size
        if self._handled > _MOST_UNTRIMMED:
            self._handled = 0
            trim_heap()

    def _copied(self, flat: _Bytes) -> _Bytes:
        if self._in_memory + flat.size > IN_MEMORY:
            with suppress(OSError):  # with no room on disk, memory has to do
                return self._spilled(flat)
        copy = flat.copy()
        self._count(copy.size)
        weakref.finalize(copy, self._count, -copy.size)
        return copy

    def _count(self, size: int) -> None:
        with self._lock:
            self._in_memory += size

    def _spilled(self, flat: _Bytes) -> _Bytes:
        with self._lock:
            file = self._with_room(flat.size)
            start, left = file.used, flat
            file.used += -(-flat.size // mmap.PAGESIZE) * mmap.PAGESIZE
            # Not through the mapping, where a full disk would kill the process.
            file.writer.seek(start)
            while left.size:
                left = left[file.writer.write(left) :]
        return np.frombuffer(file, np.uint8, flat.size, start)

    def _open_files(self) -> list[_File]:
        files = [file for reference in self._files if (file := reference()) is not None]
        self._files = list(map(weakref.ref, files))
        return files

    def _with_room(self, size: int) -> _File:
        files = self._open_files()
        if files and files[-1].owner == os.getpid() and files[-1].used + size <= len(files[-1]):
            return files[-1]
        # They grow with the total, so that few are ever open.
        file = _new_file(max(size, _SMALLEST_FILE, sum(map(len, files)) // 8))
        self._files.append(weakref.ref(file))
        return file

    def note_read(self, size: int) -> None:
        self._read += size
        if self._read > _MOST_READ and hasattr(mmap, "MADV_DONTNEED"):
            with self._lock:
                self._read = 0
                for file in self._open_files():
                    file.madvise(mmap.MADV_DONTNEED)


_STORE = _Store()
kept = _STORE.kept
"""A copy of the array, never to be written: equal arrays share one."""
note_read = _STORE.note_read
"""To be told how many bytes of such copies were read."""


def taken_out(data: NDArray[Any]) -> NDArray[Any]:
    """A kept array, copied into memory."""
    _STORE.note_handled(data.nbytes)
    copy = np.empty_like(data, order="C")
    source, target, step = data.reshape(-1), copy.reshape(-1), _MOST_READ // data.itemsize
    for start in range(0, data.size, step):
        target[start : start + step] = source[start : start + step]
        note_read(source[start : start + step].nbytes)
    return copy
