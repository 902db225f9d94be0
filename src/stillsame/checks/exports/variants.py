"""The inputs that a converted model is tried on: the user's, and others made from them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stillsame.checks import varying
from stillsame.checks.context import CheckContext
from stillsame.comparison.side import Side
from stillsame.core.capabilities.conversion import Axes, Converter, Convertible
from stillsame.core.runner import Runner
from stillsame.core.values import Array, Tree, within
from stillsame.errors import NotApplicable, NothingToCheck, UsageError
from stillsame.wording import count, listing

DynamicAxes = Mapping[Any, Sequence[int]]


@dataclass(frozen=True)
class InputVariant:
    side: Side
    """The original model on these inputs."""
    words: str | None = None
    """What is other about them. None for the inputs that the model is converted with."""
    resized: bool = False


@dataclass(frozen=True)
class InputVariants:
    converter: Converter
    axes: Axes
    groups: list[list[InputVariant]]
    """One conversion, made with a group's first inputs, has to serve all of that group."""
    coverage: str

    @property
    def original(self) -> Runner:
        return self.groups[0][0].side.runner


def variants_of(context: CheckContext) -> InputVariants:
    if not isinstance(context.runner, Convertible) or context.runner.info.exported:
        raise NothingToCheck("the model is an export already; compare it with its original")
    try:
        sides = context.steady_in_eval_mode()
    except NotApplicable as reason:
        raise NotApplicable(
            "the model is random in eval mode, and converted code draws different random numbers"
        ) from reason
    assert isinstance(sides[0].runner, Convertible)
    converter = sides[0].runner.converter()
    if converter.is_compiled:
        sides = [Side(converter.uncompiled(), side.inputs) for side in sides]
    first = sides[0]
    axes, arrays = declared_axes(first, context.options.dynamic_axes), varying.input_arrays(first)
    values = _usable(first, varying.other_values(arrays), resized=False)
    sizes = _usable(first, varying.other_sizes(arrays, axes), resized=True)
    groups = {_form(first, axes): [InputVariant(first), *values]}
    for number, side in enumerate(sides[1:]):
        group = groups.setdefault(_form(side, axes), [])
        resized = bool(group) and _form(side, {}) != _form(group[0].side, {})
        group.append(InputVariant(side, f"batches[{number}]", resized))
    groups[_form(first, axes)] += sizes
    tried = [
        "the given inputs",
        *([count(len(sides) - 1, "more batch", "more batches")] if sides[1:] else []),
    ]
    coverage = f"tried {listing([*tried, *(variant.words for variant in values + sizes)], limit=12)}"
    if not sizes:
        coverage += "; the model takes no other size" if axes else "; no axis was declared dynamic"
    return InputVariants(converter, axes, list(groups.values()), coverage)


def declared_axes(side: Side, declared: DynamicAxes | None) -> Axes:
    if declared is None or not isinstance(side.runner, Convertible):
        return {}
    example = "as in {'input_ids': [0, 1]} or {0: [0]}"
    if not isinstance(declared, Mapping):
        raise UsageError(f"dynamic_axes is {declared!r}. Map inputs to lists of axes, {example}.")
    names, arrays, axes = side.runner.converter().input_names(side.inputs), varying.input_arrays(side), {}
    for key, given in declared.items():
        name = names[key] if isinstance(key, int) and 0 <= key < len(names) else str(key)
        paths = [path for path in arrays if name and within(path, name)]
        if not paths:
            raise UsageError(
                f"dynamic_axes names {key!r}, but the input tensors are {listing(arrays) or 'none'}."
            )
        # A mapping is torch.onnx.export's form, with a name for each axis.
        if not isinstance(given, list | tuple | Mapping) or not all(isinstance(axis, int) for axis in given):
            raise UsageError(f"dynamic_axes has {given!r} for {key!r}. Give a list of axes, {example}.")
        for path in paths:
            rank = arrays[path].data.ndim
            if outside := [axis for axis in given if not -rank <= axis < rank]:
                raise UsageError(f"dynamic_axes names axis {outside[0]} of {path}, which is {arrays[path]}.")
            axes[path] = tuple(sorted({axis % rank for axis in given}))
    return {path: own for path, own in axes.items() if own}


def _form(side: Side, axes: Axes) -> tuple[object, ...]:
    """What an export fixes: all but the values of arrays, and the sizes of declared axes."""
    arrays = varying.input_arrays(side)
    return tuple(
        (path, arrays[path].dtype, *(None if k in axes.get(path, ()) else n for k, n in enumerate(shape)))
        if path in arrays and (shape := arrays[path].data.shape)
        else (path, str(leaf))
        for path, leaf in side.native.root.inputs.items()
    )


def _usable(given: Side, made: Iterable[tuple[str, Tree]], *, resized: bool) -> list[InputVariant]:
    """Inputs that the original raises on, or turns to NaN, were not valid after all."""
    sides = ((words, given.given(v)) for words, v in made)
    return [
        InputVariant(side, words, resized)
        for words, side in sides
        if not side.native.failure and (_finite(side) or not _finite(given))
    ]


def _finite(side: Side) -> bool:
    return all(
        np.isfinite(leaf.data).all() for leaf in side.native.outputs.values() if isinstance(leaf, Array)
    )
