"""The exceptions that stillsame raises on purpose, and how others are sorted into them."""

from __future__ import annotations

import dis
import errno
import os
import pickle
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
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
    if isinstance(error, StepFailed):  # its message names the exception that ended the step
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def needs_gradients(error: object) -> bool:
    """The model differentiates inside its forward pass. torch says so only in its message."""
    return "require grad" in str(error)


def is_autograd_refusal(error: str) -> bool:
    """Of an error in the backward pass alone: frameworks say with these that there is no derivative."""
    return error.startswith(("RuntimeError", "NotImplementedError", "MXNetError"))


class NotApplicable(Exception):
    """The step is not on offer for this model, these inputs or this environment. The message says why.

    A default run lists the check as skipped. One that was asked for by name is inconclusive.
    """


class NothingToCheck(NotApplicable):
    """The check has no meaning for this model, so it is skipped even where it was asked for by name."""


class StepFailed(Exception):
    """A step other than a forward pass raised, in the model's own code or its framework's."""


class Unsupported(NotApplicable, UsageError):
    """This version of the framework lacks what a step needs. The message names the version.

    The check is skipped. A call that gives no report, such as `record`, raises it as a `UsageError`.
    """


@contextmanager
def refusal_skips(what: str) -> Iterator[None]:
    """Many healthy models do not fit a format. A failing disk or a bug in the model is another matter."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_resources(error)
        if isinstance(error, OSError) or "I/O error" in str(error):
            raise
        if not _is_formats_refusal(what, error):
            raise StepFailed(f"under {what} the model raises {one_line(error, 160)}") from error
        raise NothingToCheck(f"{what} refuses the model ({one_line(error, 160)})") from error


# These take each object apart by its own methods, so a bug in one can surface in the library's frames.
_BY_OBJECT_PROTOCOL = ("pickle", "deepcopy")
_CANNOT_BE_COPIED = re.compile(
    r"\b(can ?not|can't|not|only)\b.*(pickl|cop[yi]|seriali[sz]|local object)|no default __reduce__"
    r"|(pickl|cop[yi]|seriali[sz]).*\b(not|only)\b.*\b(support|allow|possible|have)|only be shared between"
    r"|'functools.partial' object has no attribute '__name__'",  # pickle, on a partial bound as a method
    re.IGNORECASE,
)
_LIBRARY_FOLDERS = (str(Path(os.__file__).parent), str(Path(__file__).parent), "<frozen")
_CODING_ERRORS = ("NameError", "UnboundLocalError", "ZeroDivisionError", "RecursionError", "SyntaxError")


def is_coding_error(error: str) -> bool:
    """No library turns an input down with one of these. `error` is as `one_line` gives it."""
    return error.partition(":")[0] in _CODING_ERRORS


def _is_formats_refusal(what: str, error: Exception) -> bool:
    if is_coding_error(one_line(error)):
        return False
    if isinstance(error, (pickle.PickleError, NotImplementedError)) or _CANNOT_BE_COPIED.search(str(error)):
        return True
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    in_libraries = all(file.startswith(_LIBRARY_FOLDERS) or "-packages" in file for file in files)
    return in_libraries and what not in _BY_OBJECT_PROTOCOL


def refuses_inputs(error: str, cause: BaseException | None = None) -> bool:
    """The model turns these inputs down on purpose, or lacks an optional one, such as the targets.

    Anything else may be a bug. `cause` is the exception itself, unless another process raised it.
    """
    kind, _, message = error.partition(":")
    innermost, left_out = cause and cause.__traceback__, False
    if not innermost:
        on_purpose = left_out = True
    else:
        for frame, _ in traceback.walk_tb(innermost):
            names = frame.f_code.co_varnames[: frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount]
            if frame.f_code.co_name == "forward":
                left_out = left_out or any(frame.f_locals.get(name, name) is None for name in names)
        while innermost.tb_next is not None:
            innermost = innermost.tb_next
        on_purpose = dis.opname[innermost.tb_frame.f_code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS"
    if kind in ("ValueError", "AssertionError", "NotImplementedError"):
        return on_purpose
    if kind == "RuntimeError":
        return left_out and on_purpose and cause is not None
    return kind in ("TypeError", "AttributeError") and left_out and "None" in message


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
