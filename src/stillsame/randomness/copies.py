"""Counts the parts of a result that are copies of one another."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict

from stillsame.core.values import Array, Tree

_STEP = re.compile(r"(?=[.\[])")
_MOST_ROWS = 1024
# Fewer whole numbers than this agree by chance.
_FEWEST_INTEGERS = 4


def copies_in(result: Tree) -> int:
    """Among the items of each container, and the rows of each array."""
    contents: dict[tuple[str, ...], list[bytes]] = defaultdict(list)
    weights: dict[tuple[str, ...], int] = defaultdict(int)
    for path, leaf in result.items():
        steps = tuple(filter(None, _STEP.split(path)))
        parts = [(steps[:depth], leaf) for depth in range(1, len(steps) + 1)]
        if isinstance(leaf, Array) and leaf.data.ndim:
            rows = enumerate(leaf.data[:_MOST_ROWS])
            parts += [((*steps, str(number)), Array(row, leaf.dtype)) for number, row in rows]
        for key, part in parts:
            content = part.data.tobytes() if isinstance(part, Array) else str(part).encode(errors="replace")
            contents[key].append(hashlib.blake2b(content, digest_size=8).digest())
            weights[key] += _weight(part) if isinstance(part, Array) else 1
    telling = [(key[:-1], *parts) for key, parts in contents.items() if weights[key] >= _FEWEST_INTEGERS]
    return len(telling) - len(set(telling))


def _weight(array: Array) -> int:
    """How unlikely it is to come twice by chance. Zeros, and any other fill, come often."""
    data = array.data
    if not data.any() or (data.size > 1 and (data == data.flat[0]).all()):
        return 0
    return _FEWEST_INTEGERS if array.inexact and (data != data.round()).any() else int(data.size)
