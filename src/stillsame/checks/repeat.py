"""`repeat`: in eval mode, one input gives one result, call after call."""

from __future__ import annotations

from dataclasses import replace

from stillsame.causes.scene import Scene
from stillsame.checks.results import Result
from stillsame.checks.trial import Trial, self_disagreement
from stillsame.judge.contrast import contrast
from stillsame.judge.side import Side


def run(trial: Trial) -> Result:
    return Result.worst(_repeat(side) for side in trial.in_eval_mode)


def _repeat(side: Side) -> Result:
    scene = Scene("repeat", "other-seed", "the first call", "the second call", "between two calls")
    reseeded = Side(side.subject.with_seed(1), side.inputs)
    if same_seed := self_disagreement(side, reseeded, ("the model",)):
        return replace(same_seed, status="differs", reason=None)
    return Result.worst([Result.of(contrast(side, reseeded), scene), drift(side, "the model")])


def drift(side: Side, name: str) -> Result:
    """What a call leaves behind in the model does not change later results."""
    if not side.native.changed_state:
        return Result("identical")
    for calls in (1, 2):  # state that flips back and forth shows after one call, a warm-up after two
        scene = Scene("repeat", "later-call", "the first call", "a later call", f"between calls of {name}")
        result = Result.of(
            contrast(side, Side(side.subject.after_calls(side.inputs, calls), side.inputs)), scene
        )
        if result.findings:
            break
    return result
