"""Runs the reference on the inputs of some observations, and reads off what the other side showed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.comparison.twin.observation import Observation, Rows
from stillsame.comparison.twin.slips import Slip
from stillsame.core.capabilities import needs
from stillsame.core.capabilities.emulation import Emulates, Emulation, Rounding, Site
from stillsame.core.runner import Runner
from stillsame.errors import StepFailed

Outputs = list[Rows]
"""One array for each of `Reference.names`, with the rows of all observations."""

_MOST_KEPT_VALUES = 2**24
_FEWEST_KEPT_COLUMNS = 64


class Reference:
    def __init__(
        self,
        runner: Runner,
        observations: Sequence[Observation],
        weights: Mapping[str, NDArray[Any]] | None = None,
    ) -> None:
        """`weights` are those that the other side is known to hold."""
        self._runner, self._observations, self.weights = needs(runner, Emulates), observations, weights
        self._sites: list[Sequence[Site]] = []
        self._places: dict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)
        for number, observation in enumerate(observations):
            for place, shown in enumerate(observation.shown):
                self._places[shown.name, shown.values.shape[1]].append((number, place))
        groups = [[(n, observations[n].shown[p]) for n, p in own] for own in self._places.values()]
        self.names = [name for name, _ in self._places]
        self.same_columns = [own[0][1].same_columns for own in groups]
        self.prompts = np.concatenate([s.prompts * len(observations) + n for own in groups for n, s in own])
        self.observed = self._joined([[shown.values for shown in o.shown] for o in observations])
        step = -(-sum(values.size for values in self.observed) // _MOST_KEPT_VALUES)
        self._steps = [max(1, min(step, width // _FEWEST_KEPT_COLUMNS)) for _, width in self._places]
        self.exact = self.run(None, None)
        self.sites = [site for own in self._sites for site in own]

    def run(self, rounding: Rounding | None, slip: Slip | None) -> Outputs:
        read = []
        for number, observation in enumerate(self._observations):
            change = slip.change(self._sites[number]) if slip else None
            made = self._runner.emulated(observation.inputs, Emulation(self.weights or {}, rounding, change))
            if made.run.failure:
                raise StepFailed(made.run.failure.error)
            if len(self._sites) == number:
                self._sites.append(made.sites)
            read.append([shown.read(made.run.outputs) for shown in observation.shown])
        outputs = self._joined(read)
        if not all(np.isfinite(values.sum()) for values in outputs):
            raise StepFailed("it gives different shapes, NaN or infinity")
        return outputs

    def _joined(self, read: list[list[Rows]]) -> Outputs:
        parts = ([read[number][place] for number, place in own] for own in self._places.values())
        return [own[0] if len(own) == 1 else np.concatenate(own) for own in parts]

    def thinned(self, outputs: Outputs, less: Outputs) -> Outputs:
        """Some of the columns of a difference, so that several large ones fit in memory."""
        return [x[:, ::step] - y[:, ::step] for x, y, step in zip(outputs, less, self._steps, strict=True)]


def dots(xs: Outputs, ys: Outputs) -> NDArray[np.float64]:
    """For each row."""
    products = [np.einsum("ij,ij->i", x, y) for x, y in zip(xs, ys, strict=True)]
    return np.concatenate(products, dtype=np.float64)


def dot(xs: Outputs, ys: Outputs) -> float:
    return float(dots(xs, ys).sum())


def minus(xs: Outputs, ys: Outputs) -> Outputs:
    return [x - y for x, y in zip(xs, ys, strict=True)]
