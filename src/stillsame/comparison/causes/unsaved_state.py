"""Something that decides the results does not come back from the checkpoint."""

from __future__ import annotations

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.causes.values import both_values
from stillsame.comparison.fault import Fault

_FIXES = {
    "buffer": "Register the buffer with persistent=True, then save again.",
    "parameter": "Keep the layer in an nn.ModuleList or nn.ModuleDict, not a plain list or dict.",
    "tensor": "Register it as a buffer or parameter (or use ParameterList), then save again.",
    "setting": "Pass it to the constructor when loading, or save it with get_extra_state().",
    "generator": "Save its state with get_extra_state(), or draw from torch's global generator.",
    "hook": "Register the hook again after loading, or move its work into forward.",
    "method": "Patch the new instance too, or put the change into the class.",
}


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    if labels.relation not in ("reload", "copy", "moved") or not fault.attributes or fault.failure:
        return None
    attribute = fault.attributes[0].attribute
    phrase, evidence = both_values(fault.attributes[0], labels)
    if labels.relation != "reload":
        step = (
            "_apply or train" if labels.relation == "moved" else "__getstate__, __setstate__ or __deepcopy__"
        )
        message = f"{attribute.role} {attribute.name} does not survive: it {phrase}"
        return Cause("not-restored", message, f"Look at what the module's own {step} does to it.", evidence)
    if attribute.saved:
        fix = (
            "See that it is saved, unrounded, and that no load hook or key sharing its memory overwrites it."
        )
        message = f"{attribute.role} {attribute.name} does not come back from the checkpoint: it {phrase}"
        return Cause("not-restored", message, fix, evidence)
    message = (
        f"{attribute.role} {attribute.name} affects the results but is not in the checkpoint: it {phrase}"
    )
    return Cause("unsaved-state", message, _FIXES.get(attribute.role, _FIXES["tensor"]), evidence)
