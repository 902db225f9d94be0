"""Reads text and JSON files as editors on any system save them."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from stillsame.core.limits import DEEPEST, LARGEST_LINE, MIB, is_too_deep
from stillsame.errors import UsageError, one_line
from stillsame.targets.lfs import refuse_pointers

_UNDECODED = re.compile("[\udc80-\udcff]")


def read_text(path: Path, largest: int, remedy: str) -> str:
    """`remedy` is for a file of over `largest` bytes."""
    refuse_pointers(path)
    try:
        # A pipe states no size, so the read is bounded as well.
        with path.open("rb") as file:
            size = path.stat().st_size
            data = b"" if size > largest else file.read(size or largest + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read ({one_line(error, 120)}). Check the path.") from None
    if max(size, len(data)) > largest:
        raise UsageError(f"{path} is over the limit of {largest // MIB:,} MiB. {remedy}")
    try:
        # The standard library's detector knows UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path} is not UTF-8 text (see line {line}). Save it as UTF-8.") from None
    # Joined files carry a byte-order mark in the middle, and `copy` on Windows ends them with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a")


def text_lines(path: Path) -> Iterator[str]:
    """One at a time, with any line end as a newline. Form feeds and Unicode separators end no line."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, errors="surrogateescape" if "8" in encoding else "strict") as lines:
        for number, line in enumerate(iter(partial(lines.readline, LARGEST_LINE + 1), ""), 1):
            if len(line) > LARGEST_LINE:
                raise UsageError(
                    f"Line {number} of {path} is over the limit of {LARGEST_LINE // MIB} MiB. "
                    "Put each example on a line of its own."
                )
            if _UNDECODED.search(line):
                raise UsageError(f"{path} is not UTF-8 text (see line {number}). Save it as UTF-8.")
            yield line.replace("\ufeff", "").rstrip("\x1a")


def parsed_json(text: str, path: Path | str, remedy: str) -> Any:
    """`remedy` says what the file should hold."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
            raise UsageError(f"{path} gives {repeated!r} twice. Remove one.")
        return found

    try:
        data = json.loads(text, object_pairs_hook=without_repeats)
        if not is_too_deep(data):
            return data
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " * isinstance(path, Path)  # otherwise `path` names the line
        raise UsageError(
            f"{path} is not valid JSON: {error.msg} at {line}column {error.colno}. {remedy}"
        ) from None
    except UsageError:
        raise
    except ValueError:  # Python refuses to convert thousands of digits
        raise UsageError(f"{path} holds a number that is too long. {remedy}") from None
    except RecursionError:
        pass
    raise UsageError(f"{path} is nested over the limit of {DEEPEST} levels. {remedy}")
