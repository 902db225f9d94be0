"""Errors in the user's own code, told with their frames and not ours."""

from __future__ import annotations

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stillsame.errors import UsageError, one_line

_PACKAGE = Path(__file__).resolve().parents[2]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_MOST_FRAMES = 8


class UserCodeError(UsageError):
    """The target's code raised. The original is the `__cause__`."""


@contextmanager
def running_user_code(activity: str) -> Iterator[None]:
    try:
        yield
    # A script's sys.exit(0) must not become our exit code, which would read as `same`.
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"{activity} raised {one_line(error)}") from error


def user_frames(error: UsageError) -> list[traceback.FrameSummary]:
    """The frames of the user's code behind a usage error, innermost last."""
    if error.__cause__ is None:
        return []
    frames = [
        frame for frame in traceback.extract_tb(error.__cause__.__traceback__) if _is_outside_stillsame(frame)
    ]
    own = [frame for frame in frames if not _is_installed(frame)]
    if not own and isinstance(error, UserCodeError):
        own = frames  # the target is itself an installed package
    return own[-_MOST_FRAMES:]


def _is_outside_stillsame(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename).resolve()
    if frame.filename.startswith("<") or path.is_relative_to(_PACKAGE):
        return False
    return _is_installed(frame) or not path.is_relative_to(_STANDARD_LIBRARY)


def _is_installed(frame: traceback.FrameSummary) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(frame.filename).parts)
