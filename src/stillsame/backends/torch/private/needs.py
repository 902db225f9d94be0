"""Tries private APIs out before they are relied on.

Found in the middle of a run, one that is gone would pass for an error in the model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from stillsame.errors import Unsupported, one_line

TESTED = "2.6 to 2.14"

met: set[Need] = set()


@dataclass(frozen=True)
class Need:
    purpose: str
    probe: Callable[[], object]
    """Raises unless the APIs are there, and act as they are expected to."""

    def require(self) -> None:
        if self not in met:
            with needed_for(self.purpose):
                self.probe()
            met.add(self)


@contextmanager
def needed_for(purpose: str) -> Iterator[None]:
    """Around code that only a change in torch can make fail."""
    try:
        yield
    except (Unsupported, MemoryError):
        raise
    except Exception as error:
        raise unsupported(purpose, one_line(error, 160)) from error


def unsupported(purpose: str, cause: str) -> Unsupported:
    return Unsupported(
        f"torch {torch.__version__} lacks or has changed what stillsame needs for {purpose} ({cause}). "
        f"Use another version of either; this stillsame is tested with torch {TESTED}."
    )


def expect(holds: object, api: str) -> None:
    if not holds:
        raise RuntimeError(f"{api} does not act as expected")


def expect_names(holder: object, *names: str) -> None:
    """For what cannot be tried out without harm."""
    for name in names:
        getattr(holder, name)
