"""The live model computes from a cache that no longer fits its weights."""

from __future__ import annotations

from stillsame.causes.scene import Cause, Scene
from stillsame.judge.fault import Fault


def explain(fault: Fault, scene: Scene) -> Cause | None:
    if not fault.cache or scene.relation not in ("reload", "copy", "moved"):
        return None
    name = fault.slots[0].slot.name
    return Cause(
        "stale-cache",
        f"the live model is the wrong one, not {scene.b}: it computes from {name}, a cache that was filled "
        "earlier and no longer fits its weights",
        f"Clear {name} whenever the weights change, or do not cache what depends on them.",
    )
