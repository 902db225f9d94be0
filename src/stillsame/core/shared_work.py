"""Results that the runs of one comparison share. Each is filed under its contents, so none goes stale."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Shelf = dict[Hashable, Any]

_SHELF: ContextVar[Shelf | None] = ContextVar("shelf", default=None)


def shelf() -> Shelf | None:
    """None outside `sharing`."""
    return _SHELF.get()


@contextmanager
def sharing() -> Iterator[None]:
    present = _SHELF.get()
    token = _SHELF.set({} if present is None else present)
    try:
        yield
    finally:
        _SHELF.reset(token)
