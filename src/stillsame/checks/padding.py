"""`padding`: in eval mode, what lies behind the mask does not reach the real positions."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stillsame.checks.context import CheckContext
from stillsame.checks.varying import input_arrays, row_lengths
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.cut_side import cut_sides
from stillsame.comparison.pipeline import compare_steady_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.padding import Mask, Padding
from stillsame.core.values import Array, Tree, same_tree

_SHORTER = SideLabels(
    "padding", "other-batch", "the padded row", "the bare row", "when a row's padding is cut off"
)
_REFILLED = SideLabels(
    "padding", "other-batch", "the batch", "the refilled batch", "when the padding holds different values"
)


class _Marker(NamedTuple):
    """An input that says where the padding is."""

    name: str
    real: Mask
    unpadded: Array
    """What it would hold if there were none."""
    judged: bool
    """The judge knows it for a mask too, and leaves the padded outputs out."""


def run(context: CheckContext) -> Result:
    return Result.worst(_on_one_batch(side, context.tolerance) for side in context.steady_in_eval_mode())


def _on_one_batch(side: Side, tolerance: float | None) -> Result:
    markers = list(_markers(side))
    padded = [marker for marker in markers if not marker.real.all()]
    if not padded:
        return Result(
            "skipped", "the inputs hold no mask or lengths with padding", nothing_to_check=not markers
        )
    name, real, unpadded, judged = padded[0]
    if same_tree(side.native.outputs, side.given({name: unpadded}).native.outputs):
        return Result.does_not_apply(f"the model ignores {name}")
    on_the_right = bool(real[:, 0].all())
    results, outputs = [], None
    if on_the_right and (shorter := _without_padding(side, real, tolerance)):
        result, outputs = shorter
        results.append(result)
    if judged and not any(result.findings for result in results):
        results += _with_other_padding(side, name, real, outputs, tolerance, tokens_too=not on_the_right)
    for result in results:
        result.notes = []  # of masked positions, which is what this check is about
    return (
        Result.worst(results)
        if results
        else Result("skipped", "the model does not run with different padding")
    )


def _markers(side: Side) -> Iterator[_Marker]:
    arrays = input_arrays(side)
    masks = Padding.of(dict(arrays)).masks
    # The same test serves masks with spare axes, as attention takes them, and booleans under any name.
    flattened: Tree = {
        f"{path}mask" if "mask" not in path.lower() else path: Array(a.data.reshape(len(a.data), -1), a.dtype)
        for path, a in arrays.items()
        if path not in masks and a.data.size and a.data.ndim > 1
        if sum(size > 1 for size in a.data.shape[1:]) == 1 and ("mask" in path.lower() or a.dtype == "bool")
    }
    others = Padding.of(flattened).masks
    for path, array in arrays.items():
        if (real := masks.get(path, others.get(path, others.get(f"{path}mask")))) is not None:
            mark = array.data.reshape(real.shape)[real][0]
            yield _Marker(path, real, Array(np.full_like(array.data, mark), array.dtype), path in masks)
    for path, full in row_lengths(arrays).items():
        if "len" in path.lower() and (lengths := arrays[path]).data.max() == full:
            real = np.arange(full) < lengths.data[:, None]
            yield _Marker(path, real, Array(np.full_like(lengths.data, full), lengths.dtype), False)


def _position_axes(array: Array, real: Mask) -> tuple[int, int] | None:
    """The batch axis and the position axis of an input that the mask covers."""
    shape = array.data.shape
    layouts = ((0, 1), (1, 0), (0, 2), (0, 3))
    return next(
        (a for a in layouts if max(a) < len(shape) and (shape[a[0]], shape[a[1]]) == real.shape), None
    )


def _main_outputs(side: Side) -> list[str]:
    """Not caches and the like: they keep what they are given, padding included."""
    arrays = [
        path for path, leaf in side.native.outputs.items() if isinstance(leaf, Array) and leaf.data.ndim
    ]
    depth = min((path.count(".") + path.count("[") for path in arrays), default=0)
    return [path for path in arrays if path.count(".") + path.count("[") == depth]


def _without_padding(side: Side, real: Mask, tolerance: float | None) -> tuple[Result, list[str]] | None:
    """The shortest row with its padding and without. Left padding moves positions, so only for the right."""
    row = int(real.sum(axis=1).argmin())
    length = int(real[row].sum())
    alone: Tree = {}
    bare: Tree = {}
    for path, leaf in side.native.root.inputs.items():
        if isinstance(leaf, Array) and (axes := _position_axes(leaf, real)):
            alone[path] = padded = Array(leaf.data.take([row], axes[0]), leaf.dtype)
            bare[path] = Array(padded.data.take(range(length), axes[1]), leaf.dtype)
        elif isinstance(leaf, Array) and leaf.data.shape[:1] == (len(real),):
            alone[path] = bare[path] = Array(leaf.data[[row]], leaf.dtype)
    whole, part, cut = side.given(alone), side.given(bare), partial(_start_of, real.shape[1], length)
    outputs = [
        path
        for path in _main_outputs(whole)
        if isinstance(x := whole.native.outputs[path], Array)
        and isinstance(y := part.native.outputs.get(path), Array)
        and cut(x.data, y.data) is not None
    ]
    if not outputs:
        return None
    return compare_steady_sides(*cut_sides(whole, part, cut, outputs), _SHORTER, tolerance), outputs


def _start_of(padded: int, bare: int, whole: NDArray[Any], part: NDArray[Any]) -> NDArray[Any] | None:
    sizes = list(zip(whole.shape, part.shape, strict=False))
    if whole.ndim != part.ndim or any(x != y and (x, y) != (padded, bare) for x, y in sizes):
        return None
    return np.asarray(whole[tuple(slice(y) for _, y in sizes)])


def _with_other_padding(
    side: Side, name: str, real: Mask, outputs: list[str] | None, tolerance: float | None, *, tokens_too: bool
) -> list[Result]:
    """Healthy models read the pad token to find a row's end, so right-padded tokens are left alone."""
    padding = Padding({name: real})
    arrays = (
        (p, leaf)
        for p, leaf in side.native.root.inputs.items()
        if isinstance(leaf, Array) and "mask" not in p
    )
    covered = [(path, leaf, keep) for path, leaf in arrays if (keep := padding.keep(leaf)) is not None]
    if not covered:
        return []
    path, leaf, keep = max(covered, key=lambda found: found[1].inexact)
    if outputs is None:  # without knowing how each follows the length, only those that the mask covers
        outputs = [p for p in _main_outputs(side) if _is_covered(side, p, padding, tokens=not leaf.inexact)]
    if not outputs or not (leaf.inexact or tokens_too):
        return []
    keep = np.broadcast_to(keep, leaf.data.shape)
    filling = np.resize(leaf.data[keep][::-1], leaf.data.shape)  # real values, so they are valid ones
    refilled = side.given({path: Array(np.where(keep, leaf.data, filling), leaf.dtype)})
    if refilled.native.failure:
        return []
    return [compare_steady_sides(*cut_sides(side, refilled, lambda *_: None, outputs), _REFILLED, tolerance)]


def _is_covered(side: Side, path: str, padding: Padding, *, tokens: bool) -> bool:
    leaf = side.native.outputs[path]
    return tokens or padding.keep(leaf) is not None or (isinstance(leaf, Array) and leaf.data.ndim <= 2)
