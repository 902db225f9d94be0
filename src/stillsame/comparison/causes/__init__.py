"""Turns a located fault into a finding. A cause is one function, named in `_CAUSES`."""

from __future__ import annotations

from typing import Any

from stillsame.comparison.causes import code, runs, state
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.fault import Fault
from stillsame.report import Finding

# The first that fits is taken, so the specific come before the general.
_CAUSES = (
    code.port,
    code.backward,
    runs.self_disagreement,
    runs.neighbours,
    state.shared_with_original,
    state.changed_by_block,
    state.detached_weights,
    state.stale_cache,
    state.unsaved_state,
    runs.raises,
    code.arithmetic,
    state.rearranged_weights,
    state.attribute,
    code.computation,
    runs.outputs,
)


def finding_for(fault: Fault, labels: SideLabels) -> Finding:
    cause = next(cause for explain in _CAUSES if (cause := explain(fault, labels)))
    if labels.relation == "two-models":
        cause = state.with_origins(cause, fault, labels)
    evidence: dict[str, Any] = {**fault.evidence, **cause.evidence}
    source = None
    if labels.when:
        evidence["when"] = labels.when
    if fault.failure is not None:
        source = fault.failure.source
        evidence["layer_type"] = fault.failure.layer_type
    elif fault.call is not None:
        source = (fault.reached and fault.reached.a.call_site) or fault.call.a.source
        evidence.update(layer_type=fault.call.a.layer_type, input="equal" if fault.input_equal else "unknown")
        evidence.update({"given": "incoming gradient"} if labels.backward else {})
    if fault.attributes:
        evidence["role"] = fault.attributes[0].attribute.role
    if fault.also_at:
        evidence["also_at"] = fault.also_at
    if proof := cause.proof or _proof(fault, labels):
        evidence["proof"] = proof
    return Finding(
        check=labels.check,
        kind=cause.kind,
        where=fault.where,
        source=source,
        message=cause.message,
        confirmed=fault.confirmed and fault.nature != "quantised",
        evidence=evidence,
        fix=cause.fix,
        exhibit=fault.exhibit,
    )


def _proof(fault: Fault, labels: SideLabels) -> str | None:
    if fault.nature == "raises" and fault.attributes:
        return f"with the value from {labels.a} put in here, it runs"
    if fault.nature == "quantised":  # to swap in a layer's result would cover for any fault in it
        return "this quantiser cannot be taken out, so its error is not told from a fault"
    if fault.nature not in ("state", "code"):
        return None
    if fault.nature == "code" and not fault.where and not fault.confirmed:
        return "the model's own top-level code cannot be swapped out to prove it"
    what, places = "value" if fault.attributes else "result", len(fault.also_at) + 1
    undone = f"the {what}s from {labels.a} put in at these {places} places"
    if places == 1:
        undone = f"the {what} from {labels.a} put in here"
    compared = "gradients" if labels.backward else "outputs"
    return f"with {undone}, the {compared} {'agree' if fault.confirmed else 'still differ'}"
