"""Two models hold different values in a parameter, buffer or setting."""

from __future__ import annotations

from stillsame.causes.scene import Cause, Scene
from stillsame.causes.values import both_values
from stillsame.judge.fault import Fault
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


def explain(fault: Fault, scene: Scene) -> Cause | None:
    if fault.nature != "state":
        return None
    slot = fault.slots[0].slot
    phrase, evidence = both_values(fault.slots[0], scene)
    message = f"{slot.role} {slot.name} {phrase}"
    fix = _FIXES[slot.role].format(name=slot.name)
    if slot.role == "mode":
        training, other = (scene.a, scene.b) if evidence["a"] else (scene.b, scene.a)
        message = f"this layer is in training mode in {training} and in eval mode in {other}"
    elif slot.role == "generator":
        message, evidence = f"the private generator {slot.name} is in another state in {scene.b}", {}
    elif slot.role == "buffer" and not slot.saved:
        fix = "It is not in the state dict: build it alike in both, and keep casts to half away from it."
    if more := [pair.slot.name for pair in fault.slots[1:] if pair.slot.module == slot.module]:
        message += f"; {listing(more)} differ{'s' * (len(more) == 1)} too"
    return Cause(slot.role, message, fix, evidence)
