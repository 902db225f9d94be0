"""Holds a model on many ranks against a single-process reference."""

from __future__ import annotations

from stillsame.backends.distributed.runner import DistributedRunner
from stillsame.checks.sharded.blame import judged
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.pipeline import self_disagreement
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.values import output_name
from stillsame.wording import listing


def same_outputs(reference: Side, spread: Side, labels: SideLabels, tolerance: float | None) -> Result:
    runner = spread.runner
    assert isinstance(runner, DistributedRunner)
    result = self_disagreement(reference, spread, (labels.a, labels.b)) or judged(
        reference, spread, labels, tolerance
    )
    if split := runner.joiner.output_spots(0):
        names = listing(map(output_name, split), limit=3)
        result.notes.append(
            f"Each rank returns a piece of {names}. The pieces were joined for the comparison."
        )
    return result
