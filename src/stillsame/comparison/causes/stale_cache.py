"""The live model computes from a cache that no longer fits its weights."""

from __future__ import annotations

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.fault import Fault


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    if not fault.cache or labels.relation not in ("reload", "copy", "moved"):
        return None
    name = fault.attributes[0].attribute.name
    return Cause(
        "stale-cache",
        f"the live model is the wrong one, not {labels.b}: it computes from {name}, a cache that was filled "
        "earlier and no longer fits its weights",
        f"Clear {name} whenever the weights change, or do not cache what depends on them.",
    )
