"""The outputs agree, but a layer makes other gradients out of equal ones."""

from __future__ import annotations

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.fault import Fault
from stillsame.core.capabilities.differentiation import PARAMETERS, WEIGHTS
from stillsame.core.gap import measure
from stillsame.core.values import Array, Tree, paired_paths

_FIND_THE_CUT = "Look here for a detach(), .data, .item(), a no_grad block or a detour through NumPy."
_AGREES = 1e-9


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    if not labels.backward or fault.nature != "code" or fault.call is None:
        return None
    a, b = fault.call.a.outputs or {}, fault.call.b.outputs or {}
    passed_on = {path: leaf for path, leaf in a.items() if path not in (WEIGHTS, PARAMETERS)}
    agrees = all(measure(a[path], b[path]).relative < _AGREES for path in passed_on if path in b)
    evidence = {"weights_alone": agrees and fault.reached is None}
    if (child := fault.reached) and (side := _zero_side(child.a.inputs, child.b.inputs)):
        message = f"in {labels.name(side)} its own code lets no gradient back to {child.a.key.path}"
        return Cause("gradient-missing", message, _FIND_THE_CUT, evidence)
    if not agrees and (side := _zero_side(passed_on, b)):
        return Cause(
            "gradient-missing", f"in {labels.name(side)} it lets no gradient through", _FIND_THE_CUT, evidence
        )
    return Cause(
        "gradient",
        "its results agree, but it makes other gradients out of equal ones",
        "Check a custom backward here with torch.autograd.gradcheck, and look for a detach() on one branch.",
        evidence,
    )


def _zero_side(a: Tree, b: Tree) -> str | None:
    for path_a, path_b in paired_paths(a, b):
        x, y = a[path_a], b[path_b]
        if isinstance(x, Array) and isinstance(y, Array) and x.data.any() != y.data.any():
            return "b" if x.data.any() else "a"
    return None
