"""`deepcopy`: the copy gives the same results, and goes on giving them when the original changes."""

from __future__ import annotations

from stillsame.causes.scene import Scene
from stillsame.checks.results import Result
from stillsame.checks.trial import Trial
from stillsame.judge.contrast import contrast
from stillsame.judge.side import Side

_EQUAL = Scene("deepcopy", "copy", "the model", "the copy", "after deepcopy")
_INDEPENDENT = Scene("deepcopy", "changed-original", "the copy", "the copy later", "in a deep copy")


def run(trial: Trial) -> Result:
    trial.require_module()
    copy, beside_changed = trial.subject.deep_copies()
    equal = trial.held_against(copy, _EQUAL)
    if equal.findings:
        return equal
    inputs = trial.sides[0].inputs
    outcome = contrast(Side(copy, inputs), Side(beside_changed, inputs))
    patches = [
        slot for slot in copy.census().slots.values() if slot.role in ("method", "hook") and slot.read(None)
    ]
    for fault in outcome.faults:
        held = [slot.path for slot in patches if slot.module == fault.where]
        if len(held) == 1:
            fault.where = held[0]
    return Result.worst([equal, Result.of(outcome, _INDEPENDENT)])
