"""Code that should only have looked at the model changed one of its attributes."""

from __future__ import annotations

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.causes.values import both_values
from stillsame.comparison.fault import Fault


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    if labels.relation != "after-block" or not fault.attributes:
        return None
    before, after = fault.attributes[0].a, fault.attributes[0].b
    attribute = fault.attributes[0].attribute
    if fault.failure and after and after.inference and not (before and before.inference):
        return Cause(
            "inference-tensor",
            f"{attribute.name} now holds a tensor made in inference mode, which autograd refuses to use",
            f"Use torch.no_grad() in place of inference_mode(), or clear {attribute.name} afterwards.",
        )
    phrase, evidence = both_values(fault.attributes[0], labels)
    raising = f"; the model now raises {fault.failure.error}" if fault.failure else ""
    message = f"{attribute.role} {attribute.name} {phrase}{raising}"
    return Cause(
        "state-changed", message, f"Put {attribute.name} back afterwards, or work on a copy.", evidence
    )
