"""Turns a model's results, weights and settings into the values of a trace."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.core.padding import Padding
from stillsame.core.pieces import Piece
from stillsame.core.state import ModelState
from stillsame.core.values import Array, Leaf, Tree
from stillsame.traces.model import OWN_LAYOUT, Reading, StoredAttribute, Value
from stillsame.traces.sketch import RESULT_WIDTH, WEIGHT_WIDTH, Sketch, checksum, sketch, ties


def real(data: NDArray[Any]) -> NDArray[Any]:
    """Complex numbers get a last axis of two."""
    return np.stack([data.real, data.imag], axis=-1) if data.dtype.kind == "c" else data


def result_value(array: Array, padding: Padding, *, whole: bool) -> Value:
    data, keep = real(array.data), padding.keep(array)
    forms = {False: data}
    if keep is not None:
        forms[True] = real(np.where(keep, array.data, 0))
    readings = tuple(
        Reading(layout, masked, sketch(form, RESULT_WIDTH, order=order))
        for masked, form in forms.items()
        for layout, order in _layouts(data.shape)
    )
    return Value(data.shape, array.dtype, array.inexact, checksum(data), readings, data if whole else None)


def weight_value(array: Array, *, whole: bool) -> Value:
    if isinstance(array, Piece):
        return _piece_value(array)
    data = real(array.data)
    reading = Reading(OWN_LAYOUT, False, sketch(data, WEIGHT_WIDTH))
    return Value(data.shape, array.dtype, array.inexact, checksum(data), (reading,), data if whole else None)


def _piece_value(piece: Piece) -> Value:
    """This piece's term of the whole weight's value. A strided piece is sketched block by block."""
    data = real(piece.data)
    beyond = data.shape[piece.data.ndim :]
    shape, row = (*piece.spot.whole, *beyond), np.zeros(2 + 2 * WEIGHT_WIDTH)
    for block in itertools.product(*map(_stretches, piece.spot.indices)):
        start = (*(first for first, _ in block), *(0 for _ in beyond))
        values = np.asarray(data[tuple(part for _, part in block)])
        row += sketch(values, WEIGHT_WIDTH, whole=shape, start=start).row
    return Value(
        shape, piece.dtype, piece.inexact, checksum(data), (Reading(OWN_LAYOUT, False, Sketch(row)),)
    )


def _stretches(indices: NDArray[np.int64]) -> list[tuple[int, slice]]:
    """Each run of neighbouring places: where it starts in the whole, and where it lies in the piece."""
    ends = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1), len(indices)]
    return [(int(indices[a]), slice(a, b)) for a, b in itertools.pairwise(ends) if a < b]


def added(pieces: list[Value]) -> Value:
    """A weight's value, from those of its pieces."""
    reading = Reading(OWN_LAYOUT, False, Sketch(np.sum([piece.sketch.row for piece in pieces], axis=0)))
    return replace(pieces[0], checksum=sum(piece.checksum for piece in pieces) % 2**64, readings=(reading,))


def with_float64(native: Value, wide: Value | None) -> Value:
    if wide is None or wide.shape != native.shape:
        return native
    both = zip(native.readings, wide.readings, strict=True)
    return replace(native, readings=tuple(replace(ours, float64=theirs.native) for ours, theirs in both))


def _layouts(shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """One sketch serves every order of the axes, unless that changes the order of two of one length."""
    axes = tuple(range(len(shape)))
    yield OWN_LAYOUT, axes
    seen = {ties(shape)}
    others = {"channels-last": (0, *axes[2:], 1), "time-first": (1, 0, *axes[2:])}
    for layout, order in others.items() if len(shape) > 1 else ():
        if ties(shape, order) not in seen:
            seen.add(ties(shape, order))
            yield layout, order


_LONGEST_TEXT = 80


def attributes_of(model_state: ModelState, *, whole: bool) -> list[StoredAttribute]:
    attributes: list[StoredAttribute] = []
    known: dict[int, dict[str, Value]] = {}  # tied weights are read once
    for attribute in model_state.attributes.values():
        if attribute.role == "mode":
            continue
        if attribute.identity is not None and attribute.identity in known:
            attributes.append(
                StoredAttribute(
                    attribute.module, attribute.name, attribute.role, "", None, known[attribute.identity]
                )
            )
        elif tree := attribute.read(None):
            tensors = {
                path: weight_value(leaf, whole=whole)
                for path, leaf in tree.items()
                if isinstance(leaf, Array) and (leaf.data.ndim or attribute.holds_tensors)
            }
            rest = {path: leaf for path, leaf in tree.items() if path not in tensors}
            attributes.append(
                StoredAttribute(
                    attribute.module, attribute.name, attribute.role, _text(rest), _number(rest), tensors
                )
            )
            if attribute.identity is not None and not rest:
                known[attribute.identity] = tensors
    return attributes


def _text(tree: Tree) -> str:
    parts = [str(leaf) if _is_position(path) else f"{path}={leaf}" for path, leaf in tree.items()]
    text = ", ".join(parts)
    if len(text) <= _LONGEST_TEXT:
        return text
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
    return f"{text[: _LONGEST_TEXT - 20]}... #{digest[:12]}"


def _is_position(path: str) -> bool:
    return not path.strip("[]0123456789")


def _number(tree: Tree) -> float | None:
    leaf: Leaf | None = tree.get("") if len(tree) == 1 else None
    if not isinstance(leaf, Array) or leaf.data.dtype.kind not in "iuf":
        return None
    number: float = leaf.data.item()
    return number if math.isfinite(number) else None
