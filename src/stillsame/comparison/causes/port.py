"""A cause that was found by values, and brings its own words."""

from __future__ import annotations

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.fault import Fault


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    if fault.explanation is None:
        return None
    ours, theirs = (labels.a, labels.b) if fault.side == "a" else (labels.b, labels.a)
    kind, *texts = fault.explanation
    message, fix = (text.replace("{ours}", ours).replace("{theirs}", theirs) for text in texts)
    if "up_to" in fault.evidence:
        message += f", up to {fault.evidence['up_to'] or 'the top level'}"
    places = f"at these {len(fault.also_at) + 1} places" if fault.also_at else "here"
    outcome = "agree" if fault.confirmed else "still differ"
    proof = f"once {ours} is changed to match {places}, the outputs {outcome}"
    if not fault.tried:
        proof = f"this is the first result that {theirs} never has; it could not be put in to prove it"
    keys = ("ours", "theirs") if fault.side == "a" else ("theirs", "ours")
    values = {
        side: fault.evidence.pop(key) for side, key in zip("ab", keys, strict=True) if key in fault.evidence
    }
    return Cause(kind, message, fix, values, proof)
