"""What a gap in logits means for the user: changed predictions, and the KL divergence."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.trace.padding import Padding
from stillsame.trace.run import Run
from stillsame.trace.values import Array, Leaf, same_leaf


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
    x, y = a.data[rows], b.data[rows]
    with np.errstate(all="ignore"):
        log_p, log_q = _log_softmax(x), _log_softmax(y)
        kl = np.where(log_p > -np.inf, np.exp(log_p) * (log_p - log_q), 0).sum(axis=-1).mean()
    return {"changed": int((x.argmax(-1) != y.argmax(-1)).sum()), "total": len(x), "kl": max(float(kl), 0.0)}


def _log_softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))
