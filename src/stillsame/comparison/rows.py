"""How far apart two runs are in each row of a batch. This measures, and judges nothing."""

from __future__ import annotations

import math
import operator
import sys
from dataclasses import astuple, dataclass

import numpy as np

from stillsame.comparison.predictions import effect_on_embeddings, effect_on_predictions, logits_path
from stillsame.core.caches import cache_paths
from stillsame.core.padding import Padding
from stillsame.core.run import Run
from stillsame.core.values import Array, Leaf, paired_paths, same_leaf


@dataclass
class Row:
    """Or the sum of some."""

    gap: float = 0.0
    """The largest among its outputs. Infinite where a side raises."""
    blank: int = 0
    """The main output starts with NaN or infinity."""
    predictions: int = 0
    changed: int = 0
    kl: float = 0.0
    """Summed over the predictions."""
    embeddings: int = 0
    cosine: float = 0.0

    def __add__(self, other: Row) -> Row:
        return Row(*map(operator.add, astuple(self), astuple(other)))

    @property
    def mean_kl(self) -> float | None:
        return self.kl / self.predictions if self.predictions else None

    @property
    def mean_cosine(self) -> float | None:
        return self.cosine / self.embeddings if self.embeddings else None


def rows_of(a: Run, b: Run, size: int, *, classifies: bool) -> list[Row]:
    """`classifies`: the main output holds class scores, whatever its name."""
    x, y = a.outputs, b.outputs
    pairs = {path: (x[path], y[other]) for path, other in paired_paths(x, y)}
    if a.failure or b.failure or not pairs:
        return [Row(math.inf) for _ in range(size)]
    padding, cached = Padding.of(a.root.inputs), cache_paths(x, y)
    unequal = {path: pair for path, pair in pairs.items() if not same_leaf(*pair)}
    by_row = {
        path: (p, q)
        for path, (p, q) in pairs.items()
        if isinstance(p, Array) and isinstance(q, Array) and path not in cached
        if p.data.shape[:1] == q.data.shape[:1] == (size,)
    }
    # An output with no batch axis speaks for every row, and a cache only where nothing else differs.
    shared = [padding.gap(*pair).relative for path, pair in unequal.items() if path not in {*by_row, *cached}]
    least = max(shared, default=0.0) or sys.float_info.min * (bool(unequal) and unequal.keys() <= cached)
    logits = logits_path(a, None)
    floats = (path for path, (p, _) in by_row.items() if p.inexact and p.data.ndim > 1 and p.data.size)
    main = logits if logits in by_row else min(floats, key=lambda p: by_row[p][0].data.ndim, default=None)
    rows = []
    for number in range(size):
        own = Padding({name: mask[[number]] for name, mask in padding.masks.items() if len(mask) == size})
        parts = {
            path: tuple(Array(z.data[number : number + 1], z.dtype) for z in by_row[path]) for path in by_row
        }
        row = Row(max([least, *(own.gap(*parts[path]).relative for path in parts if path in unequal)]))
        if main is not None:
            p, q = parts[main]
            _add_effect(row, p, q if row.gap else None, own, scores=classifies or main == logits)
        rows.append(row)
    return rows


def _add_effect(row: Row, a: Array, b: Leaf | None, padding: Padding, *, scores: bool) -> None:
    """`b` is None where it equals `a`."""
    row.blank = not np.isfinite(a.data.flat[0])
    if b is None and scores:  # counted as effect_on_predictions would, with no pass over the logits
        cut = Array(a.data[..., :2], a.dtype)
        row.predictions = (effect_on_predictions(cut, cut, padding) or {"total": 0})["total"]
    elif b is None:
        row.embeddings, row.cosine = 1, 1.0
    elif scores and (effect := effect_on_predictions(a, b, padding)):
        row.predictions, row.changed, row.kl = (
            effect["total"],
            effect["changed"],
            effect["kl"] * effect["total"],
        )
    elif not scores and (cosine := effect_on_embeddings(a, b, padding)):
        row.embeddings, row.cosine = 1, cosine["mean"]
