"""Guesses at what a misspelt name was meant to be."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

from stillsame.wording import listing


def suggestion(name: str, known: Iterable[str], limit: int = 8) -> str:
    """A sentence that offers the closest known name, or else lists the choices."""
    choices = {choice.lower(): choice for choice in sorted(known)}
    typed = name.lower()
    # A name cut short, such as `eps` or `mask`, is close in spelling to nothing.
    longer = [choice for choice in choices if choice.startswith(typed)]
    longer += [choice for choice in choices if f"_{typed}" in choice or f".{typed}" in choice]
    slips = get_close_matches(typed, choices, n=1, cutoff=0.85)
    if close := slips or longer or get_close_matches(typed, choices, n=1):
        return f"Did you mean {choices[close[0]]!r}?"
    return f"The choices are {listing(choices.values(), limit)}." if choices else "There are none."
