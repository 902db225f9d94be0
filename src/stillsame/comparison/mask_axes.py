"""Finds by experiment which axes of a model's outputs a mask applies to. A size that fits proves nothing."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property

import numpy as np

from stillsame.core.gap import measure
from stillsame.core.padding import Axes, Mask, Shape, fitting_axes, laid_on, usual_axes
from stillsame.core.run import Run
from stillsame.core.values import Array, Tree

Rerun = Callable[[Tree], Tree | None]
"""From other values for some inputs to the model's outputs. None if it does not run on them."""

# An encoder's mask does not cover these inputs, though they often have its shape.
_SECOND_SEQUENCE = frozenset({"decoder", "tgt", "target", "targets", "labels"})
# The real positions may move by rounding, which is far less than the padded ones move.
_MOST_SPILL = 0.05


class MaskAxes:
    """For one mask. Each experiment is made once, and only if asked for."""

    def __init__(self, name: str, real: Mask, native: Run, resized: Rerun, refilled: Rerun) -> None:
        self._name, self._real = name, real
        self._inputs, self._outputs = _arrays(native.root.inputs), _arrays(native.outputs)
        self._run_resized, self._run_refilled = resized, refilled

    def __call__(self, shape: Shape) -> Axes | None:
        """Arrays of a shape that no output has lie in inner layers, where a guess only affects the place."""
        found = {self._of_output(path) for path, leaf in self._outputs.items() if leaf.data.shape == shape}
        if not found:
            return usual_axes(self._real, shape)
        return found.pop() if len(found) == 1 else None

    def _of_output(self, path: str) -> Axes | None:
        output = self._outputs[path].data
        fitting = fitting_axes(self._real, output.shape)
        shorter = self._shorter.get(path) if fitting else None
        if shorter is None or shorter.data.ndim != output.ndim:
            shown = (axes for axes in fitting if self._is_filled(path, axes) or self._moves_alone(path, axes))
            return next(shown, None)
        following = [axes for axes in fitting if shorter.data.shape[axes[1]] != output.shape[axes[1]]]
        if len({batch for batch, _ in following}) > 1 < len(self._real):  # as many heads or layers as rows
            following = [axes for axes in following if self._moves_alone(path, axes)] or following
        return next(iter(following), None)

    @cached_property
    def _covered(self) -> dict[str, Axes]:
        """The other inputs that the mask fits, the one that it most likely belongs to first."""
        own = _words(self._name)

        def unlikeliness(path: str) -> tuple[bool, bool, int]:
            words = _words(path)
            return "mask" in path.lower(), bool((words - own) & _SECOND_SEQUENCE), -len(words & own)

        paths = sorted((path for path in self._inputs if path != self._name), key=unlikeliness)
        return {
            path: axes for path in paths if (axes := usual_axes(self._real, self._inputs[path].data.shape))
        }

    @cached_property
    def _shorter(self) -> dict[str, Array]:
        """The outputs for one position fewer, in the mask and in as few other inputs as the model allows."""
        paths = list(self._covered)
        outputs = self._shortened(paths)
        for path in reversed(paths[1:]):
            fewer = [other for other in paths if other != path]
            if (found := self._shortened(fewer)) is not None:
                paths, outputs = fewer, found
        return _arrays(outputs or {})

    def _shortened(self, paths: list[str]) -> Tree | None:
        position = 0 if self._real[:, 0].sum() < self._real[:, -1].sum() else -1
        axes = {self._name: 1, **{path: self._covered[path][1] for path in paths}}
        shorter = {
            path: Array(np.delete(self._inputs[path].data, position, axis), self._inputs[path].dtype)
            for path, axis in axes.items()
        }
        return self._run_resized({**self._inputs, **shorter})

    @cached_property
    def _refilled(self) -> dict[str, Array]:
        """The outputs with other values in the padding. This suits a model that takes one length only."""
        if not self._covered:
            return {}
        path, axes = next(iter(self._covered.items()))
        data = self._inputs[path].data
        keep = np.broadcast_to(laid_on(self._real, axes, data.ndim), data.shape)
        filling = np.resize(data[keep][::-1], data.shape)  # real values, so they are valid ones
        refilled = Array(np.where(keep, data, filling), self._inputs[path].dtype)
        return _arrays(self._run_refilled({**self._inputs, path: refilled}) or {})

    def _moves_alone(self, path: str, axes: Axes) -> bool:
        before, after = self._outputs[path], self._refilled.get(path)
        if after is None:
            return False
        keep = laid_on(self._real, axes, before.data.ndim)
        return measure(before, after, keep).distance < _MOST_SPILL * measure(before, after, ~keep).distance

    def _is_filled(self, path: str, axes: Axes) -> bool:
        """The model writes one value over the padded positions, and that value stands nowhere else."""
        data = self._outputs[path].data
        keep = np.broadcast_to(laid_on(self._real, axes, data.ndim), data.shape)
        padded = data[~keep]
        filled = data == padded[0] if padded[0] == padded[0] else data != data
        return padded.size > 1 and np.array_equal(filled, ~keep)


def _arrays(tree: Tree) -> dict[str, Array]:
    return {path: leaf for path, leaf in tree.items() if isinstance(leaf, Array) and leaf.data.ndim}


def _words(path: str) -> set[str]:
    return set(re.findall("[a-z]+", path.lower()))
