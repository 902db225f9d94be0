"""The exceptions that stillsame raises on purpose, and how others are sorted into them."""

from __future__ import annotations

import errno
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stillsame.report import Report


class UsageError(ValueError):
    """A mistake in the call or its files. The message names the cause and the remedy."""


class Changed(AssertionError):
    """The verdict was not `same`. `report` says why."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def one_line(error: BaseException, limit: int = 300) -> str:
    """An exception as its type and the start of its message."""
    text = " ".join(str(error).split())
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def needs_gradients(error: object) -> bool:
    """The model differentiates inside its forward pass. torch says so only in its message."""
    return "require grad" in str(error)


class NotApplicable(Exception):
    """The step makes no sense for this model, or its library cannot take it. The message says why."""


class StepFailed(Exception):
    """A step other than a forward pass raised, in the model's own code or its framework's."""


class Unsupported(NotApplicable, UsageError):
    """This version of the framework lacks what a step needs. The message names the version.

    The check is skipped. A call that gives no report, such as `record`, raises it as a `UsageError`.
    """


@contextmanager
def refusal_skips(what: str) -> Iterator[None]:
    """Many healthy models do not fit a format. A failing disk is another matter."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_resources(error)
        if isinstance(error, OSError) or "I/O error" in str(error):
            raise
        raise NotApplicable(f"{what} refuses the model ({one_line(error, 160)})") from error


@contextmanager
def users_mistake(activity: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{activity} raised {one_line(error)}{remedy and '. ' + remedy}") from error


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


class OutOfResources(UsageError):
    """It says nothing of the model. Steps let it through, and the check that it ends is undecided."""


def out_of_resources(error: BaseException) -> OutOfResources | None:
    chain = [error]
    while chain[-1].__cause__ is not None and len(chain) < _LONGEST_CHAIN:
        chain.append(chain[-1].__cause__)
    shortage = (
        error if isinstance(error, OutOfResources) else next(filter(None, map(_read, chain[::-1])), None)
    )
    for link in chain if shortage else ():
        # The frames hold what filled the memory, and putting the model back needs some.
        traceback.clear_frames(link.__traceback__)
    return shortage


def raise_if_out_of_resources(error: BaseException) -> None:
    """For every handler that would take an exception for the model's doing."""
    shortage = out_of_resources(error)
    if shortage is not None:
        raise shortage from None


def _read(error: BaseException) -> OutOfResources | None:
    told = _TOLD.search(str(error))
    if told:
        return OutOfResources(told[0])
    text, code = f"{type(error).__name__}: {error}", error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError) or code == errno.ENOMEM or _MEMORY.search(text):
        return OutOfResources(f"Memory ran out ({one_line(error, 200)}). Free some, or use a smaller batch.")
    if code in _DISK_CODES or _DISK.search(text):
        return OutOfResources(
            f"Disk space ran out ({one_line(error, 200)}). Free some, or set TMPDIR to a folder with more."
        )
    return None
