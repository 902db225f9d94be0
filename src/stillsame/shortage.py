"""Tells a machine that has run out of memory or disk from a model that is at fault."""

from __future__ import annotations

import errno
import re
import traceback

from .errors import UsageError, one_line

# Most libraries raise a bare RuntimeError for these, and another process sends only the text.
_MEMORY = re.compile(
    r"MemoryError\b|(can't|Cannot) allocate memory|not enough memory|bad_alloc|bad allocation"
    r"|(CUDA|HIP|XPU|backend|error:|failed:) out of memory|_ALLOC_FAILED|RESOURCE_EXHAUSTED"
    r"|Failed to allocate (CPU )?[Mm]emory"
)
_DISK = re.compile(
    r"No space left|not enough space on the disk|Disk quota exceeded|File too large"
    r"|No usable temporary directory|file write failed|unexpected pos \d|iostream error"
    r"|\d requested and \d+ written"
)
_DISK_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TOLD = re.compile(r"(Memory|Disk space) ran out \(.*")
_LONGEST_CHAIN = 20


class Shortage(UsageError):
    """It says nothing of the model. Steps let it through, and the check that it ends is undecided."""


def shortage_behind(error: BaseException) -> Shortage | None:
    chain = [error]
    while chain[-1].__cause__ is not None and len(chain) < _LONGEST_CHAIN:
        chain.append(chain[-1].__cause__)
    shortage = error if isinstance(error, Shortage) else next(filter(None, map(_read, chain[::-1])), None)
    for link in chain if shortage else ():
        # The frames hold what filled the memory, and putting the model back needs some.
        traceback.clear_frames(link.__traceback__)
    return shortage


def stop_if_short(error: BaseException) -> None:
    """For every handler that would take an exception for the model's doing."""
    shortage = shortage_behind(error)
    if shortage is not None:
        raise shortage from None


def _read(error: BaseException) -> Shortage | None:
    told = _TOLD.search(str(error))
    if told:
        return Shortage(told[0])
    text, code = f"{type(error).__name__}: {error}", error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError) or code == errno.ENOMEM or _MEMORY.search(text):
        return Shortage(f"Memory ran out ({one_line(error, 200)}). Free some, or use a smaller batch.")
    if code in _DISK_CODES or _DISK.search(text):
        return Shortage(
            f"Disk space ran out ({one_line(error, 200)}). Free some, or set TMPDIR to a folder with more."
        )
    return None
