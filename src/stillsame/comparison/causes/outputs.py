"""Faults that show in the outputs as a whole."""

from __future__ import annotations

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.fault import Fault
from stillsame.wording import listing


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    evidence = fault.evidence
    if fault.nature == "structure":
        sides = ((labels.a, evidence["only_in_a"]), (labels.b, evidence["only_in_b"]))
        message = "; ".join(
            f"only {name} returns {listing(paths, limit=3)}" for name, paths in sides if paths
        )
        return Cause("output-structure", message, "Return the same things from both, or accept this finding.")
    if fault.nature == "dtype":
        message = f"{evidence['output']} is {evidence['a']} in {labels.a} and {evidence['b']} in {labels.b}"
        return Cause("output-dtype", message, "Remove the cast; if it is meant, accept this finding.")
    if fault.nature == "tolerance":
        message = f"no layer is at fault, but the gap is above the tolerance of {evidence['tolerance']:g}"
        return Cause(
            "over-tolerance", message, "Keep more of the model in a wider dtype, or raise the tolerance."
        )
    if fault.nature == "quantised":
        message = "one side is quantised from here on, which costs more than rounding does"
        fix = "If that is meant, give the gap you accept as a tolerance; keep the costliest layers in float."
        return Cause("quantisation", message, fix)
    if fault.nature == "remainder":
        message = "the outputs differ by more than rounding in a way that could not be traced to a layer"
        return Cause(
            "unexplained", message, "Mend the other findings, if any, and compare again; or compare parts."
        )
    return None
