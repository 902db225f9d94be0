"""Reads .npy and .npz files. NumPy sets aside whatever memory a header asks for, so headers come first."""

from __future__ import annotations

import math
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from stillsame.core.limits import LARGEST_ARRAYS, MIB
from stillsame.errors import UsageError

_WRITE_IT = "Write it with numpy.save or numpy.savez."


def read_arrays(path: Path, *, trust_pickle: bool) -> dict[str, Any]:
    """By name. Those saved without one are arr_0, arr_1 and so on."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            size = path.stat().st_size
            require_small(size, path)
            array = _array(file, size, str(path), trust_pickle)
            return array.item() if array.shape == () and isinstance(array.item(), dict) else {"arr_0": array}
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            require_small(sum(member.file_size for member in members), path)
            arrays = {}
            for member in members:
                label = f"{member.filename!r} in {path}"
                # Only for these two does zipfile stop unpacking at the size that the archive states.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise UsageError(f"{label} is compressed in a way that NumPy never writes. {_WRITE_IT}")
                with archive.open(member) as stream:
                    name = member.filename.removesuffix(".npy")
                    arrays[name] = _array(stream, member.file_size, label, trust_pickle)
            return arrays


def require_small(size: int, path: Path) -> None:
    if size > LARGEST_ARRAYS:
        raise UsageError(
            f"{path} holds {size // MIB:,} MiB of arrays, over the limit of {LARGEST_ARRAYS // MIB:,} MiB. "
            "Save a few rows of it."
        )


def _array(file: IO[bytes], size: int, label: str, trust_pickle: bool) -> Any:
    npy: Any = np.lib.format
    file.seek(0)
    if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
        raise UsageError(f"{label} is not a NumPy file. {_WRITE_IT}")
    file.seek(0)
    is_first_version = npy.read_magic(file) == (1, 0)
    header = _Bounded(file, min(size, MIB))
    shape, _, dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(header)
    if dtype.hasobject and not trust_pickle:
        raise UsageError(
            f"{label} holds Python objects, and unpickling them could run code. "
            "Save arrays of numbers with numpy.savez, or pass --trust-pickle if you trust the file."
        )
    needed, present = math.prod(shape) * dtype.itemsize, size - file.tell()
    if not dtype.hasobject and not 0 <= needed <= present:
        raise UsageError(
            f"{label} is cut short or damaged: its header states {needed:,} bytes of numbers, "
            f"and {present:,} follow. Save or copy it again."
        )
    file.seek(0)
    return npy.read_array(file, allow_pickle=trust_pickle)


class _Bounded:
    """A header states its own length too."""

    def __init__(self, file: IO[bytes], largest: int) -> None:
        self._file, self._largest = file, largest

    def read(self, size: int) -> bytes:
        if size > self._largest:
            raise ValueError(f"its header states a length of {size:,} bytes")
        return self._file.read(size)
