"""Causes in what a layer computes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.clues.words import Clues
from stillsame.comparison.fault import Fault
from stillsame.core.capabilities.differentiation import PARAMETERS, WEIGHTS
from stillsame.core.gap import measure
from stillsame.core.run import CallPair
from stillsame.core.values import Array, Tree, output_name, paired_paths
from stillsame.wording import listing


def port(fault: Fault, labels: SideLabels) -> Cause | None:
    """A cause that was found by values, and brings its own words."""
    if fault.explanation is None:
        return None
    ours, theirs = (labels.a, labels.b) if fault.side == "a" else (labels.b, labels.a)
    kind, *texts = fault.explanation
    message, fix = (text.replace("{ours}", ours).replace("{theirs}", theirs) for text in texts)
    stretch = f" up to {fault.evidence['up_to'] or 'the top level'}" if "up_to" in fault.evidence else ""
    message += f",{stretch}" if stretch else ""
    places = f"at these {len(fault.also_at) + 1} places" if fault.also_at else "here"
    outcome = "agree" if fault.confirmed else "still differ"
    proof = f"once {ours} is changed to match {places}, the outputs {outcome}"
    if not fault.tried:
        proof = f"this is the first result that {theirs} never has; it could not be put in to prove it"
    keys = ("ours", "theirs") if fault.side == "a" else ("theirs", "ours")
    values = {
        side: fault.evidence.pop(key) for side, key in zip("ab", keys, strict=True) if key in fault.evidence
    }
    cause, clues = Cause(kind, message, fix, values, proof), fault.clues
    if clues and "between" in fault.evidence:  # its message has the steps
        return cause.with_clues(Clues(lines=clues.lines), (labels.a, labels.b))
    lead = f"from equal values here{stretch}," if stretch else "from equal values,"
    return replace(cause, is_vague=kind == "computation" and "operators" in fault.evidence).with_clues(
        clues, (labels.a, labels.b), lead
    )


def computation(fault: Fault, labels: SideLabels) -> Cause | None:
    """A layer's code makes other results out of equal inputs."""
    if fault.nature != "code" or fault.call is None:
        return None
    cause = _other_code(fault, fault.call, labels)
    cause = replace(cause, is_vague=cause.kind != "non-finite")
    is_plain = cause.message.startswith(_SOMETHING_ELSE)
    return cause.with_clues(fault.clues, (labels.a, labels.b), "from equal inputs," if is_plain else None)


_SOMETHING_ELSE = "it computes something else from equal inputs, and no attribute of it explains that"


def _other_code(fault: Fault, call: CallPair, labels: SideLabels) -> Cause:
    a, b = call.a, call.b
    places = " and ".join(dict.fromkeys(place for place in (a.source, b.source) if place))
    fix = f"Make the two compute the same here{f': see {places}' if places else ''}."
    if (child := fault.reached) is not None:
        message = f"its own code hands {child.a.key.path} different inputs in {labels.b} than in {labels.a}"
        if shapes := _other_shapes(child.a.inputs, child.b.inputs):
            return Cause("shape", f"{message}: shape {shapes[2]} for {shapes[1]}", fix)
        return Cause("computation", message, fix)
    if shapes := _other_shapes(a.outputs or {}, b.outputs or {}):
        return Cause(
            "shape", f"{shapes[0]} has shape {shapes[1]} in {labels.a} and {shapes[2]} in {labels.b}", fix
        )
    counts = [sum(map(_non_finite, (side.outputs or {}).values())) for side in (a, b)]
    if counts[0] != counts[1]:
        message = (
            f"it gives {counts[0]:,} NaN or infinite values in {labels.a} and {counts[1]:,} in {labels.b}"
        )
        return Cause(
            "non-finite", message, "Look here for a division by zero, a log of zero or a fully masked row."
        )
    if a.layer_type != b.layer_type:
        message = f"{a.layer_type} in {labels.a} and {b.layer_type} in {labels.b} compute different things"
    elif call.children:
        message = "its layers agree, but its own code makes something else of their results"
    else:
        message = _SOMETHING_ELSE
    if (a.children or b.children) and not call.children:
        message += "; no layer inside could be matched by name"
    return Cause("computation", message, fix)


def _other_shapes(a: Tree, b: Tree) -> tuple[str, list[int], list[int]] | None:
    for path_a, path_b in paired_paths(a, b):
        x, y = a[path_a], b[path_b]
        if isinstance(x, Array) and isinstance(y, Array) and x.data.shape != y.data.shape:
            return output_name(path_a), list(x.data.shape), list(y.data.shape)
    return None


def _non_finite(leaf: object) -> int:
    return int(np.count_nonzero(~np.isfinite(leaf.data))) if isinstance(leaf, Array) else 0


_FIND_THE_CUT = "Look here for a detach(), .data, .item(), a no_grad block or a detour through NumPy."
_AGREES = 1e-9


def backward(fault: Fault, labels: SideLabels) -> Cause | None:
    """The outputs agree, but a layer makes other gradients out of equal ones."""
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
        "its results agree, but it makes different gradients out of equal ones",
        "Check a custom backward here with torch.autograd.gradcheck, and look for a detach() on one branch.",
        evidence,
    )


def _zero_side(a: Tree, b: Tree) -> str | None:
    for path_a, path_b in paired_paths(a, b):
        x, y = a[path_a], b[path_b]
        if isinstance(x, Array) and isinstance(y, Array) and x.data.any() != y.data.any():
            return "b" if x.data.any() else "a"
    return None


def arithmetic(fault: Fault, labels: SideLabels) -> Cause | None:
    """The formulas agree in float64, but one side computes them worse than its precision demands."""
    if fault.nature != "arithmetic":
        return None
    name, graph = labels.name(fault.side), fault.evidence.pop("graph")
    overflow = fault.evidence.pop("overflow")
    if fault.evidence.pop("loses_digits"):
        return Cause(
            "precision-loss",
            f"the formulas are equal, but {name} loses digits here that the other side keeps",
            "Do this step in float32, or in a stable form: look for a long sum, a large count or a "
            "difference of near-equal terms.",
            proof="in float64 the outputs agree",
        )
    if overflow:
        return Cause(
            "non-finite",
            f"{name} overflows or loses all its digits here, giving NaN or infinity",
            "Compute this step in float32 or bfloat16, or rescale its inputs.",
            proof="in float64 the outputs agree",
        )
    if casts := fault.evidence["narrow_casts"]:
        return Cause(
            "precision-cast",
            f"{name} passes values through {listing(casts)}, which is narrower than its weights",
            "Remove the cast or the autocast block; if it is meant, give a tolerance.",
            proof="with the cast taken out, the outputs agree to rounding",
        )
    if graph == "ONNX graph":
        return Cause(
            "fused-path",
            f"the file is right, and only ONNX Runtime's optimised session of {name} is wrong",
            "Lower the session's graph_optimization_level, and report the difference to ONNX Runtime.",
            proof="with optimisation off, the outputs agree to rounding",
        )
    return Cause(
        "fused-path",
        f"{name} takes a fused or compiled path that gives different results than its plain operators",
        "Turn the fused or compiled path off, and report the difference to its makers.",
        proof="run operator by operator, the outputs agree to rounding",
    )
