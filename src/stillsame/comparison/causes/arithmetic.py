"""The formulas agree in float64, but one side computes them worse than its precision demands."""

from __future__ import annotations

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.fault import Fault
from stillsame.wording import listing


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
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
        f"{name} takes a fused or compiled path that gives other results than its plain operators",
        "Turn the fused or compiled path off, and report the difference to its makers.",
        proof="run operator by operator, the outputs agree to rounding",
    )
