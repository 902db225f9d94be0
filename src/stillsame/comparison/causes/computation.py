"""A layer's code makes other results out of equal inputs."""

from __future__ import annotations

import numpy as np

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.fault import Fault
from stillsame.core.values import Array, Tree, output_name, paired_paths


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    if fault.nature != "code" or fault.call is None:
        return None
    a, b = fault.call.a, fault.call.b
    places = " and ".join(dict.fromkeys(place for place in (a.source, b.source) if place))
    fix = f"Make the two compute the same here{f': see {places}' if places else ''}."
    if (child := fault.reached) is not None:
        message = f"its own code hands {child.a.key.path} other inputs in {labels.b} than in {labels.a}"
        if shapes := _other_shapes(child.a.inputs, child.b.inputs):
            return Cause("shape", f"{message}: shape {shapes[2]} for {shapes[1]}", fix)
        return Cause("computation", message, fix)
    if shapes := _other_shapes(a.outputs or {}, b.outputs or {}):
        return Cause(
            "shape", f"{shapes[0]} has shape {shapes[1]} in {labels.a} and {shapes[2]} in {labels.b}", fix
        )
    counts = [sum(map(_non_finite, (call.outputs or {}).values())) for call in (a, b)]
    if counts[0] != counts[1]:
        message = (
            f"it gives {counts[0]:,} NaN or infinite values in {labels.a} and {counts[1]:,} in {labels.b}"
        )
        return Cause(
            "non-finite", message, "Look here for a division by zero, a log of zero or a fully masked row."
        )
    if a.layer_type != b.layer_type:
        message = f"{a.layer_type} in {labels.a} and {b.layer_type} in {labels.b} compute different things"
    elif fault.call.children:
        message = "its layers agree, but its own code makes something else of their results"
    else:
        message = "it computes something else from equal inputs, and no attribute of it explains that"
    if (a.children or b.children) and not fault.call.children:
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
