"""What a gap means for the user: changed predictions and KL divergence, or the cosine of embeddings."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.core import spill
from stillsame.core.blocks import BLOCK
from stillsame.core.padding import Padding
from stillsame.core.run import Run
from stillsame.core.values import Array, Leaf, same_leaf

# The first term that the series leaves out is then a 60,000th of the result, or less.
_NEAR = 0.1


def logits_path(native: Run, recorded: Run | None) -> str | None:
    """The output that is named logits, or else one that a last linear layer made."""
    named = next((path for path in native.outputs if "logits" in path.lower()), None)
    if named is not None or recorded is None:
        return named
    *_, last = recorded.root.walk()
    made = (last.outputs or {}).get("") if "Linear" in last.layer_type else None
    return next((path for path, leaf in recorded.outputs.items() if made and same_leaf(leaf, made)), None)


def effect_on_predictions(a: Leaf | None, b: Leaf | None, padding: Padding) -> dict[str, Any] | None:
    if not (isinstance(a, Array) and isinstance(b, Array)) or a.data.shape != b.data.shape:
        return None
    if a.data.dtype.kind != "f" or a.data.ndim not in (2, 3) or a.data.shape[-1] < 2 or not a.data.size:
        return None
    rows = np.ones(a.data.shape[:-1], dtype=bool)
    if (keep := padding.keep(a)) is not None:
        if keep.shape[-1] > 1:  # the last axis is the position, so these are not class scores
            return None
        rows &= keep[..., 0]
    places = np.nonzero(rows)
    step, changed, kl = max(1, BLOCK // a.data.shape[-1]), 0, 0.0
    for start in range(0, len(places[0]), step):
        x, y = (side.data[tuple(axis[start : start + step] for axis in places)] for side in (a, b))
        changed += int((x.argmax(-1) != y.argmax(-1)).sum())
        with np.errstate(all="ignore"):
            kl += _divergence(x, y)
        spill.note_read(x.nbytes + y.nbytes)
    return {"changed": changed, "total": len(places[0]), "kl": max(kl / len(places[0]), 0.0)}


def effect_on_embeddings(a: Leaf, b: Leaf, padding: Padding) -> dict[str, Any] | None:
    """The cosine of each vector along the last axis, or of each sample if they are feature maps."""
    if not (isinstance(a, Array) and isinstance(b, Array)) or a.data.shape != b.data.shape:
        return None
    if a.data.dtype.kind != "f" or not a.data.ndim or not a.data.size:
        return None
    width = a.data[0].size if a.data.ndim > 3 else a.data.shape[-1]
    keep = padding.keep(a)
    x, y = (np.where(True if keep is None else keep, side.data, 0).reshape(-1, width) for side in (a, b))
    xy, xx, yy = (np.einsum("ij,ij->i", p, q, dtype=np.float64) for p, q in ((x, y), (x, x), (y, y)))
    if width < 2 or not (counted := (xx != 0) | (yy != 0)).any():
        return None
    with np.errstate(all="ignore"):
        cosines = np.nan_to_num(xy / np.sqrt(xx * yy))[counted]
    return {"mean": float(cosines.mean()), "lowest": float(cosines.min()), "total": len(cosines)}


def _divergence(x: NDArray[Any], y: NDArray[Any]) -> float:
    """Summed over these rows of logits."""
    if x.dtype == y.dtype == np.float32 and (kl := _of_near_logits(x, y)) is not None:
        return kl
    x, y = (np.subtract(side, side.max(axis=-1, keepdims=True), dtype=np.float64) for side in (x, y))
    odds = np.exp(x)
    total = odds.sum(axis=-1)
    expected = np.einsum("ij,ij->i", odds, np.where(x > -np.inf, x - y, 0)) / total
    return float((expected + np.log(np.exp(y).sum(axis=-1) / total)).sum())


def _of_near_logits(x: NDArray[Any], y: NDArray[Any]) -> float | None:
    """By a series in the difference, which float32 holds well. None unless the difference is small."""
    odds = np.exp(x - x.max(axis=-1, keepdims=True))
    odds /= odds.sum(axis=-1, keepdims=True)
    shift = y - x
    shift -= np.einsum("ij,ij->i", odds, shift)[:, None]
    if not max(shift.max(), -shift.min()) < _NEAR:
        return None
    odds *= shift * shift
    beyond_linear = np.einsum("ij,ij->i", odds, 1 / 2 + shift * (1 / 6 + shift / 24))
    return float(np.log1p(beyond_linear).sum())
