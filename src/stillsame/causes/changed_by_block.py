"""Code that should only have looked at the model changed one of its attributes."""

from __future__ import annotations

from stillsame.causes.scene import Cause, Scene
from stillsame.causes.values import both_values
from stillsame.judge.fault import Fault


def explain(fault: Fault, scene: Scene) -> Cause | None:
    if scene.relation != "after-block" or not fault.slots:
        return None
    before, after = fault.slots[0].a, fault.slots[0].b
    slot = fault.slots[0].slot
    if fault.failure and after and after.inference and not (before and before.inference):
        return Cause(
            "inference-tensor",
            f"{slot.name} now holds a tensor made in inference mode, which autograd refuses to use",
            f"Use torch.no_grad() in place of inference_mode(), or clear {slot.name} afterwards.",
        )
    phrase, evidence = both_values(fault.slots[0], scene)
    raising = f"; the model now raises {fault.failure.error}" if fault.failure else ""
    message = f"{slot.role} {slot.name} {phrase}{raising}"
    return Cause("state-changed", message, f"Put {slot.name} back afterwards, or work on a copy.", evidence)
