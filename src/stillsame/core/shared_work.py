"""Results that the runs of one comparison share. Each is filed under its contents, so none goes stale."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

SharedResults = dict[Hashable, Any]

_SHARED: ContextVar[SharedResults | None] = ContextVar("shared_results", default=None)


def shared_results() -> SharedResults | None:
    """None outside `sharing`."""
    return _SHARED.get()


@contextmanager
def sharing() -> Iterator[None]:
    present = _SHARED.get()
    token = _SHARED.set({} if present is None else present)
    try:
        yield
    finally:
        _SHARED.reset(token)
