"""One model, given one input, gives two results."""

from __future__ import annotations

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.causes.values import both_values
from stillsame.comparison.fault import Fault


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    if fault.nature == "raises":
        return None
    if labels.relation == "same-run":
        return Cause(
            "unrepeatable",
            "it disagrees with itself, even from the same state and with Python, NumPy and torch seeded",
            "Look here for an unseeded generator, the clock, uninitialised memory or state kept in a global.",
        )
    if labels.relation == "other-seed":
        return Cause(
            "random-in-eval",
            "it draws random numbers in eval mode, so it disagrees with itself from call to call",
            "Draw only if self.training; a functional dropout must be given training=self.training, "
            "and fused attention a rate of 0.",
        )
    if labels.relation != "later-call":
        return None
    fix = "Keep this out of eval mode; if the model carries state on purpose, pass reset=."
    if not fault.attributes:
        return Cause("drift", "it disagrees with itself: an earlier call changes what it gives", fix)
    attribute = fault.attributes[0].attribute
    if attribute.role == "generator":
        message = (
            f"it draws from its own generator {attribute.name} in eval mode, so it disagrees with itself"
        )
        return Cause("random-in-eval", message, "Draw only if self.training.")
    phrase, evidence = both_values(fault.attributes[0], labels)
    return Cause(
        "drift",
        f"it disagrees with itself, as each call changes {attribute.name}: it {phrase}",
        fix,
        evidence,
    )
