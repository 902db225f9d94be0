"""How a step declines: it does not apply to the model, or the user's own code is at fault."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .errors import UsageError, one_line
from .shortage import stop_if_short


class NotApplicable(Exception):
    """The step makes no sense for this model, or its library cannot take it. The message says why."""


@contextmanager
def refusal_skips(what: str) -> Iterator[None]:
    """Many healthy models do not fit a format. A failing disk is another matter."""
    try:
        yield
    except Exception as error:
        stop_if_short(error)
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
