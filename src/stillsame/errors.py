"""The exceptions that stillsame raises on purpose."""

from __future__ import annotations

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
