"""Texts that an engine wrote, as one batch that the reference and its twin can be run on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stillsame.comparison.twin import Observation
from stillsame.core.capabilities import needs
from stillsame.core.capabilities.decoding import Logits, Tokens
from stillsame.core.capabilities.emulation import Emulates, Emulation
from stillsame.core.runner import Inputs, Runner
from stillsame.core.values import Array
from stillsame.errors import StepFailed


@dataclass(frozen=True)
class Scorer:
    runner: Runner
    batch: Callable[[Sequence[Tokens], int], Inputs]
    """From rows of ids, and how many of their last positions are read."""


@dataclass(frozen=True)
class Scored:
    scorer: Scorer
    texts: Sequence[tuple[Tokens, int]]
    """Each with the length of its prompt. A step is one of the tokens after that."""

    @cached_property
    def _places(self) -> list[tuple[int, int]]:
        """Counted from the end, since a model may leave out the logits before those that are read."""
        width = max(len(text) for text, _ in self.texts)
        ranges = (range(start - width, len(text) - width) for text, start in self.texts)
        return [(row, position) for row, own in enumerate(ranges) for position in own]

    @cached_property
    def _inputs(self) -> Inputs:
        return self.scorer.batch([text[:-1] for text, _ in self.texts], -min(p for _, p in self._places))

    @cached_property
    def logits(self) -> Logits:
        """For each step, in float32."""
        runner = self.scorer.runner
        if runner.info.dtype == "float32":  # emulating spells out attention, which a long prompt makes costly
            run = runner.run(self._inputs)
        else:
            run = needs(runner, Emulates).emulated(self._inputs, Emulation()).run
        if run.failure:
            raise StepFailed(run.failure.error)
        arrays = {path: leaf.data for path, leaf in run.outputs.items() if isinstance(leaf, Array)}
        found = arrays.get(next((path for path in arrays if "logits" in path), next(iter(arrays), "")))
        rows, positions = np.array(self._places).T
        if (
            found is None
            or found.ndim != 3
            or len(found) != len(self.texts)
            or found.shape[1] < -positions.min()
        ):
            raise StepFailed("the model does not give logits for each position")
        return np.asarray(found[rows, positions], np.float32)

    def observed(self, tokens: Sequence[Sequence[int]], values: Sequence[Sequence[float]]) -> Observation:
        """Scores of some tokens at each step."""
        return Observation.of_log_probabilities(self._inputs, self._places, tokens, values)
