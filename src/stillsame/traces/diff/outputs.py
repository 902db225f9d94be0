"""What comes before numbers: which outputs of two traces go together, and their dtypes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from stillsame.comparison.causes import finding_for
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.fault import Fault
from stillsame.comparison.predictions import effect_on_predictions
from stillsame.core.padding import Padding
from stillsame.core.values import Array, Label, Opaque, output_name
from stillsame.report import Finding, prose
from stillsame.traces.diff.gaps import Apart, Layouts, apart
from stillsame.traces.diff.inputs import channel_orders
from stillsame.traces.diff.pair import Pair
from stillsame.traces.model import Output, Value
from stillsame.wording import count, listing


@dataclass
class Outputs:
    pair: Pair
    paths: dict[str, str] = field(default_factory=dict)
    gaps: dict[str, Apart] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unjudged: str | None = None
    """Why equal outputs would not show that the models are the same."""

    @property
    def unequal(self) -> dict[str, Apart]:
        return {path: gap for path, gap in self.gaps.items() if not gap.identical}

    def evidence(self) -> dict[str, Any]:
        """The figures for the logits, if they differ, else for the output that differs most."""
        gaps = self.unequal
        path = max(gaps, key=lambda p: ("logits" in p.lower(), gaps[p].relative(gaps[p].native)))
        gap = gaps[path]
        measured = [size for size in gap.rounding if size]
        own = max(measured if self.pair.a.dtype != self.pair.b.dtype else measured[:1], default=None)
        sizes = {"gap": gap.native, "rounding": own, "float64_gap": gap.float64}
        evidence: dict[str, Any] = {
            name: gap.relative(size) for name, size in sizes.items() if size is not None
        }
        x, y = self.pair.a.batch.outputs[path], self.pair.b.batch.outputs[self.paths[path]]
        if "logits" in path.lower() and isinstance(x, Value) and isinstance(y, Value):
            arrays = [None if side.data is None else Array(side.data, side.dtype) for side in (x, y)]
            effect = effect_on_predictions(arrays[0], arrays[1], Padding.of(self.pair.a.batch.inputs))
            evidence.update({"predictions": effect} if effect else {})
        return {"output": output_name(path), **evidence}

    def in_words(self) -> str:
        return "; ".join(prose.sizes(self.evidence()))

    def finding(self, fault: Fault) -> Finding:
        return finding_for(fault, SideLabels("outputs", "two-models", self.pair.a.name, self.pair.b.name))


def paired_outputs(pair: Pair, *, cast: bool) -> Outputs:
    """`cast`: the floats are expected to have different dtypes."""
    a, b = pair.a.batch.outputs, pair.b.batch.outputs
    outputs = Outputs(pair, _paths(pair))
    _structure(outputs)
    for path, other in outputs.paths.items():
        x, y = a[path], b[other]
        if not (isinstance(x, Value) and isinstance(y, Value)):
            opaque = isinstance(x, Opaque) or isinstance(y, Opaque)
            outputs.gaps[path] = Apart(0.0, identical=True) if opaque or x == y else Apart(float("inf"))
            continue
        gap = outputs.gaps[path] = apart(x, y, _layouts(pair, x, y))
        if gap.size and gap.native < apart(x, y, "equal").native:
            outputs.notes.append(f"{output_name(path)} was compared with its axes in another order.")
        if x.main_reading.masked and y.main_reading.masked and x.checksum != y.checksum:
            padding = Padding.of(pair.a.batch.inputs)
            excluded = count(padding.excluded, "position")
            outputs.notes.append(f"{excluded} masked by {listing(padding.masks)} went unjudged.")
        # Frameworks do not agree on the width of an index.
        excused = (cast if x.inexact else pair.other_framework) and x.inexact == y.inexact
        if x.dtype != y.dtype and not excused and not any(f.kind == "output-dtype" for f in outputs.findings):
            evidence = {"output": output_name(path), "a": x.dtype, "b": y.dtype}
            outputs.findings.append(outputs.finding(Fault("dtype", _maker(pair, x, y), evidence=evidence)))
    outputs.unjudged = _unjudged({**a, **b}, [a[path] for path in outputs.paths])
    return outputs


def _layouts(pair: Pair, a: Value, b: Value) -> Layouts:
    """Between two runs of one program, a transposed result is a fault. In a port it is the convention."""
    orders = channel_orders(len(a.shape)) if pair.ported else []
    if pair.rearranged and len(a.shape) > 1 and a.shape != b.shape:
        orders.append((1, 0, *range(2, len(a.shape))))
    return "any" if any(tuple(a.shape[axis] for axis in order) == b.shape for order in orders) else "equal"


def _paths(pair: Pair) -> dict[str, str]:
    """Outputs under one path; then the remaining tensors, each with the nearest of its shape."""
    a, b = pair.a.batch.outputs, pair.b.batch.outputs
    paths = {path: path for path in a if path in b}
    spare = {path: leaf for path, leaf in b.items() if path not in a and isinstance(leaf, Value)}
    for path, x in a.items():
        if path not in paths and isinstance(x, Value):
            gaps = {p: apart(x, y, _layouts(pair, x, y)) for p, y in spare.items() if y.inexact == x.inexact}
            if fitting := {other: gap.native for other, gap in gaps.items() if gap.size}:
                paths[path] = min(fitting, key=fitting.__getitem__)
                del spare[paths[path]]
    return paths


def _structure(outputs: Outputs) -> None:
    pair = outputs.pair
    a, b = pair.a.batch.outputs, pair.b.batch.outputs
    # Exporters and ports rename and drop outputs, so only both having some left over is a fault.
    renames = pair.other_framework or any(side.trace.exported for side in pair.sides)
    kept = (set(outputs.paths), set(outputs.paths.values())) if renames else (set(b), set(a))
    left = [
        [output_name(p) for p in side if p not in paired] for side, paired in zip((a, b), kept, strict=True)
    ]
    if all(left) or (any(left) and not renames):
        evidence = {"only_in_a": left[0], "only_in_b": left[1]}
        outputs.findings.append(outputs.finding(Fault("structure", "", evidence=evidence)))
    elif any(left):
        outputs.notes.append(f"Only one side returns {listing(left[0] + left[1], 3)}, which went uncompared.")


def _maker(pair: Pair, a: Value, b: Value) -> str:
    """The first innermost layer that gives these two dtypes."""
    theirs = {layer.key: layer for layer in pair.b.batch.layers}
    where = pair.a.batch.layers[0]
    for layer in pair.a.batch.layers:
        other = theirs.get(layer.key)
        if other and layer.parent is where:
            shown = [
                any((x.dtype, ys[p].dtype) == (a.dtype, b.dtype) for p, x in xs.items() if p in ys)
                for xs, ys in ((layer.inputs, other.inputs), (layer.outputs, other.outputs))
            ]
            where = layer if shown == [False, True] else where
    return where.key.path


def _unjudged(everything: dict[str, Output], paired: list[Output]) -> str | None:
    if opaque := [
        f"{output_name(p)} is {leaf}" for p, leaf in everything.items() if isinstance(leaf, Opaque)
    ]:
        return f"{listing(opaque)}, which cannot be compared; return tensors instead"
    values = [leaf for leaf in paired if isinstance(leaf, Value)]
    if any(isinstance(leaf, Label) for leaf in paired) or any(v.sketch.non_finite < v.size for v in values):
        return None
    if any(value.size for value in values):
        return "every output value is NaN or infinite, which would hide any difference"
    return "the models return no values that could be compared"
