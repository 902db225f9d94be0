"""A deep copy still reaches into the model that it was copied from."""

from __future__ import annotations

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.fault import Fault


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    if labels.relation != "changed-original":
        return None
    return Cause(
        "shared-with-original",
        "the copy still uses the original's weights here, so it changes when the original is trained",
        "Do not capture the module in a closure or weak reference: patch with types.MethodType, or subclass.",
        proof="with this layer's earlier result put in, the copy's outputs no longer move"
        if fault.confirmed
        else None,
    )
