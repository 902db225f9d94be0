"""The round trips that need no file: a deep copy, a cast, and a switch of mode."""

from __future__ import annotations

from collections import defaultdict

from stillsame.checks.context import CheckContext
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.pipeline import compare_sides, compare_steady_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import Copyable, Movable, Trainable, needs, state_of
from stillsame.core.state import Attribute
from stillsame.core.values import same_tree
from stillsame.wording import listing

_EQUAL = SideLabels("deepcopy", "copy", "the model", "the copy", "after deepcopy")
_INDEPENDENT = SideLabels("deepcopy", "changed-original", "the copy", "the copy later", "in a deep copy")


def deepcopy(context: CheckContext) -> Result:
    """The copy gives the same results, and goes on giving them when the original changes."""
    context.require_module()
    copy, beside_changed = needs(context.runner, Copyable).deep_copies()
    copies = [Side(copy, side.inputs) for side in context.sides]
    equal = Result.worst(
        compare_sides(a, b, _EQUAL, context.tolerance) for a, b in zip(context.sides, copies, strict=True)
    )
    if equal.findings:
        return equal
    inputs = context.sides[0].inputs
    shared = compare_steady_sides(copies[0], Side(beside_changed, inputs), _INDEPENDENT)
    patches = [
        attribute
        for attribute in state_of(copy).attributes.values()
        if attribute.role in ("method", "hook") and attribute.read(None)
    ]
    for fault in shared.faults:
        held = [attribute.path for attribute in patches if attribute.module == fault.where]
        if len(held) == 1:
            fault.where = held[0]
    return Result.worst(
        [equal, Result.of(shared.faults, _INDEPENDENT, shared.notes) if shared.faults else shared]
    )


_CAST = SideLabels("dtype", "moved", "the model", "the cast model", "after a cast to a wider dtype and back")


def dtype(context: CheckContext) -> Result:
    """A cast to a wider dtype and back, which loses nothing, changes nothing."""
    context.require_module()
    return context.held_against(needs(context.runner, Movable).moved("dtype"), _CAST)


_SWITCHED = SideLabels("state", "moved", "the model", "the switched model", "after a switch of mode and back")
_MOST_NAMES_TRIED = 8


def state(context: CheckContext) -> Result:
    """Nothing that the model holds has gone stale, and what is never saved is named."""
    context.require_module()
    switched = needs(context.runner, Trainable).after_mode_switch()  # train() clears many caches
    result = context.held_against(switched, _SWITCHED)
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
