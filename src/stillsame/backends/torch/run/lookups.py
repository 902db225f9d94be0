"""Catches indices outside a table before its kernel runs: a GPU would abort, or read stray memory."""

from __future__ import annotations

import re
from typing import Any

import torch

from stillsame.backends.torch import private
from stillsame.portable.lookups import OutsideTable

BAD_INDICES = re.compile(
    r"index out of range in self|is out of bounds|outside a table|is out of range|Expected idx"
)
_ALONG_AXIS = ("index_select", "gather")
_BY_ROW = ("embedding", "_embedding_bag", "_embedding_bag_forward_only", "embedding_renorm_")


class BoundsCheck(private.WatchingMode):
    """Raises for such indices or, with `mend`, moves them into the table."""

    def __init__(self, *, mend: bool) -> None:
        super().__init__()
        self._mend = mend

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = private.operator_name(func)
        if name in _BY_ROW:
            args = (args[0], self._checked(args[1], 0, len(args[0])), *args[2:])
        elif name in _ALONG_AXIS and args[0].ndim:
            args = (*args[:2], self._checked(args[2], 0, args[0].shape[args[1]]), *args[3:])
        elif name == "index" and args[0].ndim:
            axis, indices = 0, []
            for index in args[1]:
                is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
                rows = args[0].shape[min(axis, args[0].ndim - 1)]
                indices.append(index if index is None or is_mask else self._checked(index, -rows, rows))
                axis += index.ndim if is_mask else 1
            args = (args[0], indices)
        return func(*args, **(kwargs or {}))

    def _checked(self, indices: torch.Tensor, lowest: int, rows: int) -> torch.Tensor:
        if indices.is_floating_point() or indices.is_meta or indices.is_nested:
            return indices
        outside = (indices < lowest) | (indices >= rows)
        if not outside.any():
            return indices
        if self._mend:
            return indices.clamp(lowest, rows - 1)
        place = outside.nonzero()[0].tolist()
        raise OutsideTable(indices.numel(), int(outside.sum()), int(indices[tuple(place)]), place, rows)
