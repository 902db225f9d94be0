"""Recognises rotary embeddings by their values, and pairs their channels the other way."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from stillsame.core.capabilities.emulation import Change

# A bfloat16 buffer of frequencies is this far from the series.
_SAME_SERIES = 0.02


class Frequencies(NamedTuple):
    relative: torch.Tensor
    """Of each channel, as a share of the first's."""
    pairs: int
    log_base: float


def frequencies(angles: torch.Tensor) -> Frequencies | None:
    """If the angles are positions times a falling geometric series, each term once or twice."""
    if angles.ndim < 2 or angles.shape[-1] < 2:
        return None
    rows = angles.reshape(-1, angles.shape[-1])
    furthest = rows[rows[:, 0].abs().argmax()]
    relative = furthest / furthest[0]
    if not bool(((relative > 0) & (relative <= 1)).all()):
        return None
    logs = [-math.log(term) for term in sorted(set(relative.tolist()), reverse=True)]
    # Scaling for long contexts bends the slow half of the series.
    fast = logs[: max(2, len(logs) // 3)]
    step = fast[-1] / (len(fast) - 1) if len(logs) > 1 else 0.0
    if not step or any(abs(log - step * number) > _SAME_SERIES for number, log in enumerate(fast)):
        return None
    return Frequencies(relative, len(logs), round(step * len(logs), 4))


class View(NamedTuple):
    """The rotated channels of queries or keys, within the result of one operator."""

    made_by: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class Layouts:
    """Attention is blind to the order of channels, so to reorder them first is to pair them otherwise."""

    def __init__(self, change: Change | None) -> None:
        self.pairs = 0
        self._views: list[View] = [site.detail for site in change.sites] if change else []
        self._interleave = bool(change and change.value)
        self._last: View | None = None

    def view_of(self, x: torch.Tensor, made_by: int) -> View | None:
        """`x` is about to be multiplied by cosines: all its rotated channels, or one of each pair."""
        if x.ndim < 3 or self.pairs < 2 or x.shape[-1] not in (self.pairs, 2 * self.pairs):
            return None
        view = View(made_by, (*x.shape[:-1], 2 * self.pairs), (*x.stride()[:-1], 1), int(x.storage_offset()))
        last = self._last
        if last and last.made_by == made_by and view.offset - last.offset in (0, 1, self.pairs):
            return None
        self._last = view
        return view

    def reorder(self, number: int, result: Any) -> None:
        for view in self._views:
            if view.made_by == number:
                made = result if isinstance(result, torch.Tensor) else result[0]
                channels = made.as_strided(view.size, view.stride, view.offset)
                split = channels.unflatten(-1, (2, -1) if self._interleave else (-1, 2))
                channels.copy_(split.mT.flatten(-2))
