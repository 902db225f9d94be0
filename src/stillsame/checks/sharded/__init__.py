"""Holds a model on many ranks against a single-process reference."""

from __future__ import annotations

from stillsame.backends.ranks.subject import Spread
from stillsame.causes.scene import Scene
from stillsame.checks.results import Result
from stillsame.checks.sharded.blame import judged
from stillsame.checks.trial import self_disagreement
from stillsame.judge.side import Side
from stillsame.trace.values import output_name
from stillsame.wording import listing


def same_outputs(reference: Side, spread: Side, scene: Scene, tolerance: float | None) -> Result:
    subject = spread.subject
    assert isinstance(subject, Spread)
    result = self_disagreement(reference, spread, (scene.a, scene.b)) or judged(
        reference, spread, scene, tolerance
    )
    if split := subject.joiner.output_spots(0):
        names = listing(map(output_name, split), limit=3)
        result.notes.append(f"Each rank returns a piece of {names}. The pieces were joined to be judged.")
    return result
