"""`state`: nothing that the model holds has gone stale, and what is never saved is named."""

from __future__ import annotations

from collections import defaultdict

from stillsame.checks.context import CheckContext
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import Trainable, needs, state_of
from stillsame.core.state import Attribute
from stillsame.core.values import same_tree
from stillsame.wording import listing

_LABELS = SideLabels("state", "moved", "the model", "the switched model", "after a switch of mode and back")
_MOST_NAMES_TRIED = 8


def run(context: CheckContext) -> Result:
    context.require_module()
    result = context.held_against(
        needs(context.runner, Trainable).after_mode_switch(), _LABELS
    )  # train() clears many caches
    if not result.findings and not context.builds_anew and (paths := _unsaved_that_matter(context.sides[0])):
        result.notes.append(
            f"The results depend on {listing(paths, limit=4)}, which no checkpoint holds. "
            "Pass fresh= to learn whether a new instance gets the same values."
        )
    context.forget_fresh()
    return result


def _unsaved_that_matter(side: Side) -> list[str]:
    by_name: dict[str, list[Attribute]] = defaultdict(list)
    for attribute in state_of(side.runner).attributes.values():
        if (
            attribute.holds_tensors
            and not attribute.saved
            and not attribute.mirrors_saved
            and attribute.read(None)
        ):
            by_name[attribute.name].append(attribute)
    return [
        attributes[0].path
        for attributes in list(by_name.values())[:_MOST_NAMES_TRIED]
        if not same_tree(
            side.native.outputs, needs(side.runner, Trainable).disturbed(attributes).run(side.inputs).outputs
        )
    ]
