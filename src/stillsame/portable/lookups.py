"""Catches indices outside an embedding's table before its kernel runs: a GPU would read stray memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..wording import count
from .framework import Framework


class OutsideTable(IndexError):
    def __init__(self, indices: Any, outside: Any, rows: int) -> None:
        place, number = np.argwhere(outside)[0].tolist(), int(outside.sum())
        value = int(indices[tuple(place)])
        self.stillsame_evidence = {"count": number, "value": value, "index": place, "rows": rows}
        super().__init__(in_words(self.stillsame_evidence, indices.size))


def in_words(evidence: dict[str, Any], indices: int) -> str:
    number = evidence["count"]
    return (
        f"{number:,} of {count(indices, 'index', 'indices')} {'lies' if number == 1 else 'lie'} outside a "
        f"table of {count(evidence['rows'], 'row')}; the first is {evidence['value']}, at {evidence['index']}"
    )


def checked(framework: Framework, module: Any, args: tuple[Any, ...], *, mend: bool) -> tuple[Any, ...]:
    """Raises for such indices or, with `mend`, moves them into the table."""
    rows = framework.table_rows(module)
    if rows is None or not args or not isinstance(args[0], framework.tensor_type):
        return args
    indices = framework.array(args[0])
    outside = (indices < 0) | (indices >= rows)
    if not outside.any():
        return args
    if not mend:
        raise OutsideTable(indices, outside, rows)
    return (framework.like(indices.clip(0, rows - 1), args[0]), *args[1:])
