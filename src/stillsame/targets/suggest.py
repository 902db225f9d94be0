"""Guesses at what a misspelt name was meant to be."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

from stillsame.wording import listing


def suggestion(name: str, known: Iterable[str], limit: int = 8) -> str:
    """A sentence that offers the closest known name, or else lists the choices."""
    choices = {choice.lower(): choice for choice in sorted(known)}
    if close := get_close_matches(name.lower(), choices, n=1):
        return f"Did you mean {choices[close[0]]!r}?"
    return f"The choices are {listing(choices.values(), limit)}." if choices else "There are none."
