"""Two models hold different values in a parameter, buffer or setting."""

from __future__ import annotations

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.causes.values import both_values
from stillsame.comparison.fault import Fault
from stillsame.wording import listing

_FIXES = {
    "parameter": "Load the same weights into both; look for a key that was left out, renamed or overwritten.",
    "buffer": "Give both the same buffer: a checkpoint of parameters alone leaves it out.",
    "tensor": "Give both the same tensor; register it as a buffer so that a checkpoint carries it.",
    "setting": "Set {name} to the same value in both.",
    "mode": "Call eval() on both, or train() on both.",
    "generator": "Seed this generator alike in both, or draw from torch's global one.",
    "hook": "Remove the hook, or register it on both.",
    "method": "Give both the same function.",
}


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    if fault.nature != "state":
        return None
    attribute = fault.attributes[0].attribute
    phrase, evidence = both_values(fault.attributes[0], labels)
    message = f"{attribute.role} {attribute.name} {phrase}"
    fix = _FIXES[attribute.role].format(name=attribute.name)
    if attribute.role == "mode":
        training, other = (labels.a, labels.b) if evidence["a"] else (labels.b, labels.a)
        message = f"this layer is in training mode in {training} and in eval mode in {other}"
    elif attribute.role == "generator":
        message, evidence = f"the private generator {attribute.name} is in another state in {labels.b}", {}
    elif attribute.role == "buffer" and not attribute.saved:
        fix = "It is not in the state dict: build it alike in both, and keep casts to half away from it."
    if more := [
        pair.attribute.name for pair in fault.attributes[1:] if pair.attribute.module == attribute.module
    ]:
        message += f"; {listing(more)} differ{'s' * (len(more) == 1)} too"
    return Cause(attribute.role, message, fix, evidence)
