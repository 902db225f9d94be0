"""The gap at each layer of two traces, for the report's plot."""

from __future__ import annotations

from collections import defaultdict

from stillsame.core.values import within
from stillsame.report.exhibit import Exhibit, LayerGap, Sample
from stillsame.traces.diff.gaps import apart
from stillsame.traces.diff.pair import Pair
from stillsame.traces.model import Layer


def exhibit_of(pair: Pair, where: str | None) -> Exhibit:
    theirs = {layer.key: layer for layer in pair.b.batch.layers}
    in_float64 = all(side.has_float64 for side in pair.sides)
    children: dict[Layer | None, list[Layer]] = defaultdict(list)
    for layer in pair.a.batch.layers:
        children[layer.parent].append(layer)

    def measured(layer: Layer) -> LayerGap:
        gap = rounding = None
        other = theirs.get(layer.key)
        for x, y in list(zip(layer.outputs.values(), other.outputs.values() if other else (), strict=False))[
            :1
        ]:
            found = apart(x, y, "by-shape")
            gap = found.relative(found.float64 if in_float64 and found.float64 is not None else found.native)
            rounding = None if found.rounding[0] is None else found.relative(found.rounding[0])
        return LayerGap(
            layer.key.path, layer.layer_type, gap, rounding, tuple(map(measured, children[layer]))
        )

    around = [layer for layer in pair.a.batch.layers if where is not None and within(where, layer.key.path)]
    at_fault = max(around, key=lambda layer: len(layer.key.path), default=None)
    sample = _sample(at_fault, theirs[at_fault.key]) if at_fault and at_fault.key in theirs else None
    return Exhibit(measured(pair.a.batch.layers[0]), sample, in_float64)


def _sample(ours: Layer, theirs: Layer) -> Sample | None:
    """Only full traces hold the values."""
    inputs = {path: value.data for path, value in ours.inputs.items() if value.data is not None}
    for x, y in zip(ours.outputs.values(), theirs.outputs.values(), strict=False):
        if x.data is not None and y.data is not None and x.checksum != y.checksum:
            return Sample(inputs, x.data, y.data, in_float64=False)
    return None
