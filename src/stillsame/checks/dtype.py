"""`dtype`: a cast to a wider dtype and back, which loses nothing, changes nothing."""

from __future__ import annotations

from stillsame.causes.scene import Scene
from stillsame.checks.results import Result
from stillsame.checks.trial import Trial

_SCENE = Scene("dtype", "moved", "the model", "the cast model", "after a cast to a wider dtype and back")


def run(trial: Trial) -> Result:
    trial.require_module()
    return trial.held_against(trial.subject.moved("dtype"), _SCENE)
