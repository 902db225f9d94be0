"""`state`: nothing that the model holds has gone stale, and what is never saved is named."""

from __future__ import annotations

from collections import defaultdict

from stillsame.causes.scene import Scene
from stillsame.checks.results import Result
from stillsame.checks.trial import Trial
from stillsame.judge.side import Side
from stillsame.trace.state import Slot
from stillsame.trace.values import same_tree
from stillsame.wording import listing

_SCENE = Scene("state", "moved", "the model", "the switched model", "after a switch of mode and back")
_MOST_NAMES_TRIED = 8


def run(trial: Trial) -> Result:
    trial.require_module()
    result = trial.held_against(trial.subject.after_mode_switch(), _SCENE)  # train() clears many caches
    if not result.findings and not trial.builds_anew and (paths := _unsaved_that_matter(trial.sides[0])):
        result.notes.append(
            f"The results depend on {listing(paths, limit=4)}, which no checkpoint holds. "
            "Pass fresh= to learn whether a new instance gets the same values."
        )
    trial.forget_fresh()
    return result


def _unsaved_that_matter(side: Side) -> list[str]:
    by_name: dict[str, list[Slot]] = defaultdict(list)
    for slot in side.subject.census().slots.values():
        if slot.holds_tensors and not slot.saved and not slot.mirrors_saved and slot.read(None):
            by_name[slot.name].append(slot)
    return [
        slots[0].path
        for slots in list(by_name.values())[:_MOST_NAMES_TRIED]
        if not same_tree(side.native.outputs, side.subject.disturbed(slots).run(side.inputs).outputs)
    ]
