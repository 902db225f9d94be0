"""`deepcopy`: the copy gives the same results, and goes on giving them when the original changes."""

from __future__ import annotations

from stillsame.checks.context import CheckContext
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.pipeline import compare_steady_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import Copyable, needs, state_of

_EQUAL = SideLabels("deepcopy", "copy", "the model", "the copy", "after deepcopy")
_INDEPENDENT = SideLabels("deepcopy", "changed-original", "the copy", "the copy later", "in a deep copy")


def run(context: CheckContext) -> Result:
    context.require_module()
    copy, beside_changed = needs(context.runner, Copyable).deep_copies()
    equal = context.held_against(copy, _EQUAL)
    if equal.findings:
        return equal
    inputs = context.sides[0].inputs
    shared = compare_steady_sides(Side(copy, inputs), Side(beside_changed, inputs), _INDEPENDENT)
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
