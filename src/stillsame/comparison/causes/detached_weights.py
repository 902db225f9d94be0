"""A layer keeps its own references to weights, and they are no longer the registered ones."""

from __future__ import annotations

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.fault import Fault


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    if not fault.attributes or labels.relation not in ("reload", "copy", "moved"):
        return None
    live, other = fault.attributes[0].a, fault.attributes[0].b
    if not (live and other and other.mirrors_saved and live.holds_tensors and not live.mirrors_saved):
        return None
    return Cause(
        "detached-weights",
        f"the layer computes from {live.name}, which has come apart from the registered weights: what it "
        "holds is in no state dict, so saving or moving the model swaps other values in",
        f"Read the registered weights in forward, or refresh {live.name} whenever one of them is replaced.",
    )
