"""One piece of damage, and how to mend each kind."""

from __future__ import annotations

from dataclasses import dataclass

from stillsame.comparison.causes.labels import SideLabels
from stillsame.report import Finding


@dataclass(frozen=True)
class Harm:
    kind: str
    where: str | None
    message: str


_FIXES = {
    "layer-changed": "Work on copy.deepcopy(model), or put the layer back.",
    "mode-changed": "Note each module's `training` flag and restore them one by one: train() sets them all.",
    "dtype-changed": "Cast a copy: Module.to(), half() and float() change the model itself.",
    "device-changed": "Move a copy, or move the model back: Module.to() changes the model itself.",
    "weights-changed": "Work on copy.deepcopy(model), or restore a deep copy of the state dict afterwards.",
    "tie-changed": "Tie the weights again afterwards, or restore values in place.",
    "requires-grad-changed": "Note each parameter's requires_grad and restore them one by one.",
    "hook-left": "Keep the handle that registering returns, and call remove() on it in a finally block.",
    "hook-removed": "Remove only your own hooks, by their handles.",
    "gradients-left": "Call zero_grad() afterwards, or use torch.autograd.grad, which stores nothing.",
    "optimizer-detached": "Restore values in place (no assign=True), or build the optimizer again.",
    "optimizer-changed": "Restore a deep copy of optimizer.state_dict(), or use another optimizer.",
    "process-changed": "Set it with a context manager, such as torch.no_grad(), so that it is put back.",
}


def finding_of(harms: list[Harm], labels: SideLabels) -> Finding:
    """For harms of one kind."""
    first, *others = harms
    places = [
        place for place in dict.fromkeys(harm.where for harm in others) if place and place != first.where
    ]
    evidence = {"when": labels.when, **({"also_at": places} if places else {})}
    return Finding(
        check=labels.check,
        kind=first.kind,
        where=first.where,
        message=first.message,
        evidence=evidence,
        fix=_FIXES[first.kind],
    )
