"""`dtype`: a cast to a wider dtype and back, which loses nothing, changes nothing."""

from __future__ import annotations

from stillsame.checks.context import CheckContext
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.result import Result
from stillsame.core.capabilities import Movable, needs

_LABELS = SideLabels(
    "dtype", "moved", "the model", "the cast model", "after a cast to a wider dtype and back"
)


def run(context: CheckContext) -> Result:
    context.require_module()
    return context.held_against(needs(context.runner, Movable).moved("dtype"), _LABELS)
