"""Lets long work say what it is doing. Silent unless someone listens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int | None, int | None], None]

_listener: ContextVar[Listener | None] = ContextVar("stillsame_progress", default=None)


def announce(activity: str, done: int | None = None, total: int | None = None) -> None:
    """Name the step that starts now; with `done` and `total`, also move the bar."""
    if listener := _listener.get():
        listener(activity, done, total)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
