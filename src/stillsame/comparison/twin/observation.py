"""What a side showed for one batch, and how to read the same numbers off the reference's outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.comparison.side import Side
from stillsame.core.runner import Inputs
from stillsame.core.values import Array, Tree, output_name, paired_paths

Rows = NDArray[np.float32]
"""Two axes. A row is one position or sample."""

_FILL = -9e3


@dataclass(frozen=True)
class Shown:
    name: str
    values: Rows
    """Zero where nothing was shown, as `read` gives there."""
    prompts: NDArray[np.intp]
    """For each row, which of the batch's samples it is from. Those are independent."""
    read: Callable[[Tree], Rows]
    same_columns: bool = True
    """A column means the same in each row."""


@dataclass(frozen=True)
class Observation:
    inputs: Inputs
    """As the reference takes them."""
    shown: Sequence[Shown]

    @classmethod
    def of_outputs(cls, reference: Side, other: Side) -> Observation:
        """All float outputs that the two have in one shape, less what a mask excludes."""
        ours, theirs, shown = reference.native.outputs, other.native.outputs, []
        for path, other_path in paired_paths(ours, theirs):
            x, y = ours[path], theirs[other_path]
            if not (isinstance(x, Array) and isinstance(y, Array) and x.data.shape == y.data.shape):
                continue
            if x.data.dtype.kind == y.data.dtype.kind == "f" and x.data.size:
                shown.append(_of_output(path, x.data, y.data, reference.padding.keep(x)))
        return cls(reference.inputs, [one for one in shown if one.values.size])

    @classmethod
    def of_log_probabilities(
        cls,
        inputs: Inputs,
        rows: Sequence[tuple[int, int]],
        tokens: Sequence[Sequence[int]],
        values: Sequence[Sequence[float]],
    ) -> Observation:
        """For some tokens at each (sample, position) of the reference's logits. Logits serve as well.

        Only the differences within a position count, so each needs at least two tokens.
        """
        width = max(map(len, tokens))
        ids, given = np.zeros((len(rows), width), np.intp), np.full((len(rows), width), -np.inf)
        for row, (own_ids, own_values) in enumerate(zip(tokens, values, strict=True)):
            ids[row, : len(own_ids)], given[row, : len(own_ids)] = own_ids, own_values
        known = ~(given <= _FILL)
        samples, positions = np.array(rows, np.intp).T

        def centred(scores: NDArray[Any]) -> Rows:
            scores = np.where(known, scores.astype(np.float64), 0)
            mean = scores.sum(-1, keepdims=True) / np.maximum(known.sum(-1, keepdims=True), 1)
            return np.where(known, scores - mean, 0).astype(np.float32)

        def read(outputs: Tree) -> Rows:
            arrays = {path: leaf.data for path, leaf in outputs.items() if isinstance(leaf, Array)}
            logits = arrays[next((path for path in arrays if "logits" in path), next(iter(arrays)))]
            return centred(logits[samples[:, None], positions[:, None], ids])

        return cls(inputs, [Shown("log-probabilities", centred(given), samples, read, same_columns=False)])


def _of_output(path: str, x: NDArray[Any], y: NDArray[Any], keep: NDArray[np.bool_] | None) -> Shown:
    shape = x.shape if x.ndim > 1 else (x.size, 1)
    left_out = _fills(x, y)
    if keep is not None and keep.shape[-1] > 1:
        left_out = ~keep if left_out is None else left_out | ~keep
    by_row = None if keep is None or keep.shape[-1] > 1 else np.broadcast_to(keep[..., 0], shape[:-1]).ravel()
    rows = partial(_rows, shape[-1], left_out, by_row)
    prompts = np.arange(shape[0]).repeat(x.size // shape[-1] // shape[0])

    def read(outputs: Tree) -> Rows:
        leaf = outputs.get(path)
        fits = isinstance(leaf, Array) and leaf.data.shape == x.shape
        return rows(leaf.data if isinstance(leaf, Array) and fits else np.full(x.shape, np.nan))

    return Shown(output_name(path), rows(y), prompts if by_row is None else prompts[by_row], read)


def _fills(x: NDArray[Any], y: NDArray[Any]) -> NDArray[np.bool_] | None:
    """Where both hold an infinity, a NaN or a value such as -1e9, whose rounding would swamp the rest."""
    if x.min() > _FILL and x.max() < np.inf:
        return None
    finite = np.isfinite(x)
    lowest = (x == x.min(initial=_FILL, where=finite)) & (y < _FILL)
    fills: NDArray[np.bool_] = (~finite & ~(np.abs(y) < -_FILL)) | (lowest & (lowest.sum() > 1))
    return fills


def _rows(
    width: int, left_out: NDArray[np.bool_] | None, kept: NDArray[np.bool_] | None, values: NDArray[Any]
) -> Rows:
    rows = (values if left_out is None else np.where(left_out, 0, values)).reshape(-1, width)
    return (rows if kept is None else rows[kept]).astype(np.float32, copy=False)
