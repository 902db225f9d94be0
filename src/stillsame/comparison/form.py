"""The rules that come before numbers: the structure and the dtypes of two models' outputs."""

from __future__ import annotations

from stillsame.comparison.evidence import Evidence
from stillsame.comparison.fault import Fault
from stillsame.core.values import output_name
from stillsame.wording import listing


def structure(evidence: Evidence) -> tuple[Fault | None, list[str]]:
    """A fault if the sides return other things, and notes."""
    a, b = evidence.outputs.values()
    if not evidence.renames_outputs:
        left = [[output_name(path) for path in x if path not in y] for x, y in ((a, b), (b, a))]
        return (_structure_fault(left) if any(left) else None), []
    # Exporters and ports rename and drop outputs, so only spare ones on both sides are a fault.
    spare = [
        {path: output for path, output in outputs.items() if path not in paired and output.dtype}
        for outputs, paired in ((a, evidence.paths.keys()), (b, evidence.paths.values()))
    ]
    if all(spare):
        return _structure_fault(
            [[f"{output_name(p)} ({o.text})" for p, o in side.items()] for side in spare]
        ), []
    rest = listing(map(output_name, [*spare[0], *spare[1]]), limit=3)
    return None, [f"Only one side returns {rest}, which went uncompared."] if rest else []


def _structure_fault(only: list[list[str]]) -> Fault:
    return Fault("structure", "", evidence={"only_in_a": only[0], "only_in_b": only[1]})


def dtype(evidence: Evidence, *, cast: bool) -> Fault | None:
    """`cast`: the floats are expected to have different dtypes."""
    for path, other in evidence.paths.items():
        x, y = evidence.outputs["a"][path], evidence.outputs["b"][other]
        if x.dtype and y.dtype and x.dtype != y.dtype and not (cast and x.inexact and y.inexact):
            return Fault("dtype", "", evidence={"output": output_name(path), "a": x.dtype, "b": y.dtype})
    return None


def left_unjudged(evidence: Evidence) -> str | None:
    """Why equal outputs would not show that the models are the same."""
    opaque = {p: o.text for outputs in evidence.outputs.values() for p, o in outputs.items() if o.opaque}
    if opaque:
        things = listing(f"{output_name(path)} is {text}" for path, text in opaque.items())
        return f"{things}, which cannot be compared; return tensors instead"
    paired = [evidence.outputs["a"][path] for path in evidence.paths]
    if any(output.non_finite < output.size for output in paired):
        return None
    if any(output.size for output in paired):
        return "every output value is NaN or infinite, which would hide any difference"
    return "the models return no values that could be compared"
