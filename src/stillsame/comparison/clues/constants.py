"""A layer's weights against the tensors that the other side holds under any name, as a graph's constants."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stillsame.comparison.clues.relate import relation_between
from stillsame.comparison.clues.relation import MOST_LEFT, Relation
from stillsame.core import fits
from stillsame.core.capabilities.quantisation import StoresTensors
from stillsame.core.gap import measure
from stillsame.core.runner import Runner
from stillsame.core.state import Attribute, ModelState
from stillsame.core.values import Array, narrower_dtype, unit_roundoff
from stillsame.wording import scientific

Tensors = Mapping[str, NDArray[Any]]

_LARGEST = 2**24
_SAMPLES = 512
_FEWEST_VALUES = 4
_FEWEST_A_FACTOR = 8
_LEAST_LIKENESS = 0.9
_MOST_PARTS = 12


class Misfit(NamedTuple):
    name: str
    other: str
    """The name of its copy."""
    words: str
    """Completes "the copy ...". `{a}` stands for our side, and `{b}` for the other."""


def tensors_in(state: ModelState, modules: Collection[str] | None = None) -> Tensors:
    """The tensors of floats that these modules hold themselves, or that any does."""
    held = (
        (attribute.path, attribute.read(None).get(""))
        for attribute in state.attributes.values()
        if attribute.holds_tensors and (modules is None or holder(state, attribute) in modules)
    )
    return {path: leaf.data for path, leaf in held if isinstance(leaf, Array) and leaf.data.dtype.kind == "f"}


def holder(state: ModelState, attribute: Attribute) -> str:
    """A container of parameters is never called: they belong to the layer around it."""
    is_container = state.layer_types.get(attribute.module) in ("ParameterDict", "ParameterList")
    return attribute.module.rpartition(".")[0] if is_container else attribute.module


def all_tensors(runner: Runner, state: ModelState) -> Tensors:
    return runner.float_tensors() if isinstance(runner, StoresTensors) else tensors_in(state)


def rounding_between(a: Runner, b: Runner) -> float:
    """The relative gap that storing one weight in both their dtypes can leave."""
    return 2 * unit_roundoff(narrower_dtype(a.info.dtype, b.info.dtype) or "float32")


def behind_offsets(relation: Relation | None, tensors: Tensors) -> Iterator[tuple[str, float]]:
    """The vectors that the offsets are a multiple of, each with that multiple."""
    offsets = relation.offsets if relation else None
    if offsets is None or offsets.size < _FEWEST_VALUES:
        return
    for name, tensor in tensors.items():
        if tensor.size == offsets.size and np.ptp(vector := tensor.astype(np.float64).ravel()):
            times = fits.factor(vector, offsets, (0,)).item()
            left = np.linalg.norm(offsets - times * vector) / np.linalg.norm(offsets)
            if left < MOST_LEFT:
                yield name, fits.shortest(times, abs(times) * max(4 * float(left), 1e-9))


def without_copy(ours: Tensors, theirs: Tensors, rounding: float) -> list[str]:
    """Those of ours that the other side does not hold, under any name and in any layout."""

    def is_copy(tensor: NDArray[Any], values: NDArray[Any]) -> bool:
        return _gap(_sample(tensor), _sample(values)) <= rounding and _gap(tensor, values) <= rounding

    return [
        name
        for name, x in ours.items()
        if x.size and not any(is_copy(x, y) for _, y in _shaped_like(x, theirs))
    ]


def misfit(ours: Tensors, theirs: Tensors, rounding: float, *, paired: bool) -> Misfit | None:
    """The first of ours that the other side has only in a changed form. A fused one has none.

    `paired`: each are those of one layer, so the last part of a name tells which is which.
    """

    def short(name: str) -> str:
        return name.rpartition(".")[2] if paired else name

    fitting = {name: x for name, x in ours.items() if _FEWEST_VALUES <= x.size <= _LARGEST}
    for name in without_copy(fitting, theirs, rounding):
        tensor = ours[name]
        related = (
            (other, values)
            for other, values in _shaped_like(tensor, theirs)
            if short(other) == short(name) or _likeness(tensor, values) > _LEAST_LIKENESS
        )
        if nearest := min(related, key=lambda entry: _gap(tensor, entry[1]), default=None):
            found = relation_between(tensor, nearest[1], of_weights=True)
            words = found.words if found else f"is off by a relative {scientific(_gap(tensor, nearest[1]))}"
            return Misfit(name, nearest[0], words)
    return None


def fused_misfit(ours: Tensors, theirs: Tensors, rounding: float) -> Misfit | None:
    """For a matrix of ours that is some of the rows or columns of one of theirs."""
    for name, tensor in ours.items():
        parts = dict(_parts_like(tensor, theirs)) if tensor.ndim == 2 else {}
        if found := parts and misfit({name: tensor}, {**theirs, **parts}, rounding, paired=False):
            return found
    return None


def _parts_like(matrix: NDArray[Any], others: Tensors) -> Iterator[tuple[str, NDArray[Any]]]:
    for name, values in others.items():
        parts, left = divmod(values.size, matrix.size or 1)
        for axis in (0, 1) if values.ndim == 2 and 1 < parts <= _MOST_PARTS and not left else ():
            length, left = divmod(values.shape[axis], parts)
            for number, part in enumerate(() if left else np.split(values, parts, axis)):
                yield f"{name}[{':, ' * axis}{number * length}:{(number + 1) * length}]", part


def folded_misfit(name: str, tensor: NDArray[Any], theirs: Tensors, rounding: float) -> Misfit | None:
    """For a weight that may have a norm folded in, which scales its rows or its columns."""
    fitted = (
        (other, fits.factor(tensor, values, over) * tensor, values)
        for other, values in (_shaped_like(tensor, theirs) if tensor.size <= _LARGEST else ())
        for over in (tuple(axis for axis in range(tensor.ndim) if axis != own) for own in (0, 1))
        if tensor.size >= _FEWEST_A_FACTOR * tensor.shape[int(0 in over)]
    )
    other, folded, values = min(fitted, key=lambda entry: _gap(*entry[1:]), default=("", tensor, tensor))
    if (gap := _gap(folded, values)) <= 2 * rounding or not _likeness(folded, values) > _LEAST_LIKENESS:
        return None
    return Misfit(
        name, other, f"is off by a relative {scientific(gap)}, beyond what folding a norm in explains"
    )


def _shaped_like(tensor: NDArray[Any], others: Tensors) -> Iterator[tuple[str, NDArray[Any]]]:
    for name, values in others.items():
        yield from ((name, x) for x in _layouts(values, tensor.shape)) if values.size == tensor.size else ()


def _layouts(values: NDArray[Any], shape: tuple[int, ...]) -> Iterator[NDArray[Any]]:
    """Libraries transpose a weight, and give it axes of length one."""
    values, wanted = values.squeeze(), tuple(length for length in shape if length != 1)
    for axes in itertools.permutations(range(values.ndim)) if values.ndim == len(wanted) <= 5 else ():
        if (turned := values.transpose(axes)).shape == wanted:
            yield np.expand_dims(turned, [axis for axis, length in enumerate(shape) if length == 1])


def _sample(values: NDArray[Any]) -> NDArray[np.float64]:
    values = np.atleast_1d(values)
    places = np.linspace(0, values.size - 1, min(_SAMPLES, values.size)).astype(np.intp)
    return np.asarray(values[np.unravel_index(places, values.shape)], dtype=np.float64)


def _gap(x: NDArray[Any], y: NDArray[Any]) -> float:
    return measure(Array(x, ""), Array(y, "")).relative


def _likeness(x: NDArray[Any], y: NDArray[Any]) -> float:
    """The size of their correlation, less what chance gives so few values."""
    with np.errstate(all="ignore"):
        found = abs(float(np.corrcoef(_sample(x), _sample(y))[0, 1]))
    return found if x.size >= 16 or found > 1 - MOST_LEFT**2 else 0.0
