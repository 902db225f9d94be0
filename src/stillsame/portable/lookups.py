"""Catches indices outside an embedding's table before its kernel runs: a GPU would read stray memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..wording import count
from .framework import Framework


class OutsideTable(IndexError):
    def __init__(self, indices: int, outside: int, first: int, place: list[int], rows: int) -> None:
        self.evidence = {"count": outside, "value": first, "index": place, "rows": rows}
        super().__init__(
            f"{outside:,} of {count(indices, 'index', 'indices')} {'lies' if outside == 1 else 'lie'} "
            f"outside a table of {count(rows, 'row')}; the first is {first}, at {place}"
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
        place = np.argwhere(outside)[0].tolist()
        raise OutsideTable(indices.size, int(outside.sum()), int(indices[tuple(place)]), place, rows)
    return (framework.like(indices.clip(0, rows - 1), args[0]), *args[1:])
