"""Runs two models once over a file of examples, for the totals and for the batches worth judging.

Telling rounding from change costs about ten passes, so that is done where the two are furthest apart.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stillsame.api.pair import Pair
from stillsame.backends.registry import running
from stillsame.comparison.rows import Row, rows_of
from stillsame.core.capabilities import fitted_to
from stillsame.core.progress import announce
from stillsame.core.runner import Inputs
from stillsame.report import Report
from stillsame.report.data import DataTotals, WorstExample, effect_in_words
from stillsame.targets.inputs.choose import Stream
from stillsame.targets.inputs.examples import Example
from stillsame.targets.libraries.timm_models import is_timm_model
from stillsame.wording import count

_JUDGED_BATCHES = 8
_SHOWN = 10


@dataclass
class Survey:
    stream: Stream
    _sum: Row = field(default_factory=Row)
    _unequal: int = 0
    _examples: list[tuple[float, WorstExample]] = field(default_factory=list)
    _batches: list[tuple[float, list[Example]]] = field(default_factory=list)

    @classmethod
    def of(cls, pair: Pair, stream: Stream) -> Survey:
        survey, done = cls(stream), 0
        classifies = is_timm_model(pair.a.model) or is_timm_model(pair.b.model)
        with running(pair.a.model, "a", pair.reset) as a, running(pair.b.model, "b", pair.reset) as b:
            a, b = fitted_to(a, b), fitted_to(b, a)
            for group in stream.encoder.groups(stream.examples):
                announce(f"running both models on {stream.examples.path.name}", done, len(stream.examples))
                inputs = Inputs.of(stream.batch(group))
                survey._add(group, rows_of(a.run(inputs), b.run(inputs), len(group), classifies=classifies))
                done += len(group)
        return survey

    def _add(self, group: list[Example], rows: list[Row]) -> None:
        for example, row in zip(group, rows, strict=True):
            self._sum += row
            self._unequal += bool(row.gap)
            if row.gap:
                effect = effect_in_words(row.changed, row.predictions, row.mean_kl, row.mean_cosine)
                self._examples.append((row.gap, WorstExample(example.name, row.gap, effect, example.start)))
        self._examples = heapq.nlargest(_SHOWN, self._examples, key=_first)
        # Results that are all NaN are equal, and still need a judge.
        if rank := max(math.inf if row.blank else row.gap for row in rows):
            self._batches = heapq.nlargest(_JUDGED_BATCHES, [*self._batches, (rank, group)], key=_first)

    def worst_batches(self) -> list[Any]:
        if len(self.stream.examples) <= self.stream.in_first:
            return []
        return [self.stream.batch(group) for _, group in self._batches]

    def totals(self) -> DataTotals:
        examples, total = self.stream.examples, self._sum
        return DataTotals(
            str(examples.path),
            len(examples),
            self._unequal,
            total.predictions,
            total.changed,
            total.mean_kl,
            total.mean_cosine,
            [example for _, example in self._examples],
        )

    def notes(self, report: Report) -> Iterator[str]:
        totals = self.totals()
        yield " ".join(filter(None, [totals.totals(), totals.worst_in_words()]))
        judged = sum(len(group) for _, group in self._batches)
        if report.verdict != "differs" and self._unequal > max(judged, self.stream.in_first):
            yield (
                f"Rounding was told from change on {count(judged, 'example')}, in the batches with the "
                "largest gaps. The other examples ran once, and no gap among them is larger."
            )


def _first(entry: tuple[float, object]) -> float:
    return entry[0]
