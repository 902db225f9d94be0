"""A file of texts, chats, images or sounds, which is read anew on each pass and never held whole."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from stillsame.errors import UsageError

Kind = Literal["text", "chat", "tokens", "image", "audio"]
_START = 80


class Example(NamedTuple):
    name: str
    """Such as "row 7", or a file's name."""
    value: Any
    """Text, a list of messages or of token ids, or the path or bytes of an image or a sound."""

    @property
    def start(self) -> str:
        text = self.value
        if isinstance(text, list):
            text = str(text[-1].get("content") or "") if isinstance(text[-1], dict) else str(text)
        return text[:_START] if isinstance(text, str) else ""


@dataclass(frozen=True)
class Examples:
    path: Path
    kind: Kind
    count: int
    read: Callable[[], Iterator[Example]]
    notes: Sequence[str] = ()

    def __iter__(self) -> Iterator[Example]:
        return self.read()

    def __len__(self) -> int:
        return self.count

    def place(self, example: Example) -> str:
        """To start a sentence with."""
        if isinstance(example.value, Path):
            return str(example.value)
        return f"{example.name.capitalize()} of {self.path}"


def data_library(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UsageError(
            f"These inputs need {module.partition('.')[0]}, which is not installed. "
            "Install stillsame with its data extra: pip install '.[data]' in a clone."
        ) from None
