"""Small pieces of the sentences that reports and errors are made of."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listing(items: Iterable[object], limit: int = 6) -> str:
    """'a, b and c', or 'a, b and 4 more' past the limit."""
    names = [str(item) for item in items]
    if len(names) > limit:
        names = [*names[:limit], f"{len(names) - limit:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def suggestion(name: object, known: Iterable[str], limit: int = 8, otherwise: str | None = None) -> str:
    """For a misspelt name: a sentence that offers the closest known one, or else lists the choices."""
    choices = {choice.lower(): choice for choice in sorted(known)}
    typed = str(name).lower()
    # A name cut short, such as `eps` or `mask`, is close in spelling to nothing.
    longer = [choice for choice in choices if choice.startswith(typed)]
    longer += [choice for choice in choices if f"_{typed}" in choice or f".{typed}" in choice]
    slips = get_close_matches(typed, choices, n=1, cutoff=0.85)
    # A loose match that starts otherwise only shares a word, as `attention_mask` and `output_attentions` do.
    loose = get_close_matches(typed, [choice for choice in choices if choice[:1] == typed[:1]], n=1)
    close = slips or longer or loose
    if typed and close:
        return f"Did you mean {choices[close[0]]!r}?"
    if otherwise is not None:
        return otherwise
    return f"The choices are {listing(choices.values(), limit)}." if choices else "There are none."


def scientific(value: float) -> str:
    """Two digits, as in 2.5e-4."""
    digits, _, exponent = f"{value:.1e}".partition("e")
    return f"{digits}e{int(exponent)}" if value and exponent else f"{value:g}"


def printable(text: str) -> str:
    """Text that a terminal shows as it is: control codes are spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
