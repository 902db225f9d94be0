"""How large and how deep the things that stillsame reads may be. docs/limits.md lists them."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

MIB = 2**20

# About a hundred thousand layer calls. safetensors itself stops at 100 MB.
LARGEST_HEADER = 64 * MIB
LARGEST_ARRAYS = 4096 * MIB
LARGEST_TEXT = 256 * MIB
LARGEST_LINE = 16 * MIB
LARGEST_SETTINGS = 4 * MIB
LONGEST_TARGET = 4096
DEEPEST = 100

_CONTAINERS = (list, tuple, dict, deque, Mapping)


def is_too_deep(value: object) -> bool:
    """Also true of a value that holds itself."""
    level: list[Any] = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(DEEPEST):
        inner: dict[int, Any] = {}
        for container in level:
            items = container.values() if isinstance(container, Mapping) else container
            # By type first, since most items are the numbers of an array.
            if kinds := {kind for kind in set(map(type, items)) if issubclass(kind, _CONTAINERS)}:
                inner.update((id(item), item) for item in items if type(item) in kinds)
        level = list(inner.values())
    return bool(level)
