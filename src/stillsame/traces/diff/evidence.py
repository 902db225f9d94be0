"""Evidence from two traces. Nothing can be run again, so each experiment was made when recording."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.evidence import SIDES, Evidence, Float64Run, Gaps, Output, SideName
from stillsame.comparison.fault import Fault
from stillsame.comparison.noise import FLOAT32_UNIT, PART_FLOOR
from stillsame.comparison.own_rounding import Flip
from stillsame.comparison.predictions import effect_on_predictions
from stillsame.comparison.result import Result
from stillsame.comparison.rules import rounding_is_known
from stillsame.core.caches import paired_across_layouts
from stillsame.core.gap import Gap, measure
from stillsame.core.padding import Padding
from stillsame.core.parts import PART_SLACK, worst_slice
from stillsame.core.values import Array, Label, Opaque, output_name, unit_roundoff
from stillsame.report import Finding
from stillsame.traces.diff import gaps
from stillsame.traces.diff.blame import exhibit_of, findings_for, is_explained
from stillsame.traces.diff.gaps import Apart, Layouts, SketchBudget, apart
from stillsame.traces.diff.locate import Divergence, divergences
from stillsame.traces.diff.pair import Pair, channel_orders
from stillsame.traces.model import OutputSample, Value
from stillsame.wording import count, listing, scientific


class TraceEvidence(Evidence):
    def __init__(self, pair: Pair) -> None:
        self._pair, self._sides = pair, dict(zip(SIDES, pair.sides, strict=True))
        self.labels = SideLabels("outputs", "two-models", pair.a.name, pair.b.name)
        self.outputs = {
            name: {path: self._described(leaf) for path, leaf in side.batch.outputs.items()}
            for name, side in self._sides.items()
        }
        self.paths = _paths(pair)
        self.dtypes = {"a": pair.a.dtype, "b": pair.b.dtype}
        self.renames_outputs = pair.other_framework or any(side.trace.exported for side in pair.sides)
        self.notes = []
        self._apart = {path: self._measured(path) for path in self.paths}
        self._unequal = {path: gap for path, gap in self._apart.items() if not gap.identical}
        self.gaps = {path: gap.as_gap(gap.native) for path, gap in self._apart.items()}

    def _described(self, leaf: Value | Label | Opaque) -> Output:
        if not isinstance(leaf, Value):
            return Output(str(leaf), opaque=isinstance(leaf, Opaque))
        # Frameworks do not agree on the width of an index.
        dtype = "an integer" if self._pair.other_framework and not leaf.inexact else leaf.dtype
        judged = leaf.main_reading
        only_padding = judged.masked and judged.native.non_finite and not judged.native.norm
        non_finite = leaf.size if only_padding else leaf.sketch.non_finite
        return Output(
            str(leaf),
            dtype,
            leaf.inexact,
            leaf.size,
            non_finite,
            mostly_nan=judged.native.mostly_nan(leaf.size),
        )

    def _values(self, path: str) -> tuple[Value | Label | Opaque, Value | Label | Opaque]:
        return self._pair.a.batch.outputs[path], self._pair.b.batch.outputs[self.paths[path]]

    def _measured(self, path: str) -> Apart:
        x, y = self._values(path)
        if not (isinstance(x, Value) and isinstance(y, Value)):
            opaque = isinstance(x, Opaque) or isinstance(y, Opaque)
            return Apart(0.0, identical=True) if opaque or x == y else Apart(math.inf)
        gap = apart(x, y, _layouts(self._pair, x, y))
        if gap.size and gap.native < apart(x, y, "equal").native:
            self.notes.append(f"{output_name(path)} was compared with its axes in a different order.")
        a, b = self._samples(path)
        if a and b and gap.size and (sampled := measure(Array(a.native, ""), Array(b.native, "")).relative):
            # A sketch's norm takes all large values for fills. A sample shows whether they are.
            gap = replace(gap, scale=max(gap.scale, min(gap.native / sampled, gap.magnitude)))
        if x.main_reading.masked and y.main_reading.masked and x.checksum != y.checksum:
            padding = Padding.of(self._pair.a.batch.inputs)
            excluded = count(padding.excluded, "position")
            self.notes.append(f"Not compared: {excluded} masked by {listing(padding.masks)}.")
        return gap

    # Measurements

    def float64_run(self, side: SideName) -> Float64Run:
        recorded = self._sides[side]
        refusal = (
            None
            if recorded.has_float64
            else recorded.batch.no_float64 or "its outputs have a different form there"
        )
        return Float64Run(refusal, frozenset(recorded.batch.narrow_casts), recorded.batch.partly_native)

    def rounding(self, side: SideName) -> Gaps:
        readings = {
            path: gap.readings[SIDES.index(side)] for path, gap in self._apart.items() if gap.readings
        }
        return {
            path: Gap(reading.native.distance(reading.float64), self.gaps[path].scale, self.gaps[path].size)
            for path, reading in readings.items()
            if reading.float64
        }

    def _own(self, side: SideName, path: str) -> str:
        return self.paths[path] if side == "b" else path

    def own_error(self, side: SideName, path: str) -> float:
        sketched = (
            self.rounding(side).get(path, Gap(0.0)).relative if self.outputs["a"][path].inexact else 0.0
        )
        return max(sketched, self._sides[side].batch.own_errors.get(self._own(side, path), 0.0))

    def float64_gaps(self) -> Gaps:
        return {
            p: Gap(gap.float64, gap.scale, gap.size)
            for p, gap in self._apart.items()
            if gap.float64 is not None
        }

    def local_gap(self, path: str) -> float:
        """Rows and channels can be told only in the small outputs that a trace holds whole."""
        x, y = (
            Array(v.data, v.dtype) if isinstance(v, Value) and v.data is not None else None
            for v in self._values(path)
        )
        keep = (
            Padding.of(self._pair.a.batch.inputs).keep(x)
            if x and self._apart[path].readings[0].masked
            else None
        )
        parts = (gap.relative(gap.native) / PART_SLACK for gap in self._small_parts(path))
        return max(worst_slice(x, y, keep) if x and y else 0.0, max(parts, default=0.0))

    def _samples(self, path: str) -> list[OutputSample | None]:
        return [self._sides[side].batch.samples.get(self._own(side, path)) for side in SIDES]

    def _small_parts(self, path: str) -> Iterator[Apart]:
        a, b = self._samples(path)
        x, y = self._values(path)
        if not (isinstance(x, Value) and isinstance(y, Value)) or x.shape != y.shape:
            return
        if a is None or b is None or a.native.shape != b.native.shape:
            return  # an older trace has none
        if self._apart[path].native < apart(x, y, "equal").native:
            return
        for mask in np.concatenate([a.parts, b.parts]).astype(bool):
            runs = [
                None if data is None else Array(data, "") for s in (a, b) for data in (s.native, s.float64)
            ]
            native, exact, *own = (
                measure(p, q, mask) if (p := runs[i]) and (q := runs[j]) else None
                for i, j in ((0, 2), (1, 3), (0, 1), (2, 3))
            )
            if native:
                rounding = [
                    gap.distance if gap is not None and math.isfinite(gap.distance) else None for gap in own
                ]
                float64 = None if exact is None else exact.distance
                yield Apart(
                    native.distance,
                    float64,
                    (rounding[0], rounding[1]),
                    native.scale,
                    x.sketch.magnitude,
                    native.size,
                    inexact=True,
                )

    def figures(self, *, exact: bool = True) -> dict[str, Any]:
        """Those of the logits, if they differ, else of the output that differs most."""
        path = max(self._unequal, key=lambda p: ("logits" in p.lower(), self.gaps[p].relative))
        gap = self._unequal[path]
        measured = [size for size in gap.rounding if size]
        own = max(measured if self.is_cast else measured[:1], default=None)
        sizes = {"gap": gap.native, "rounding": own, "float64_gap": gap.float64}
        figures: dict[str, Any] = {
            name: gap.relative(size) for name, size in sizes.items() if size is not None
        }
        x, y = self._values(path)
        if "logits" in path.lower() and isinstance(x, Value) and isinstance(y, Value):
            arrays = [None if side.data is None else Array(side.data, side.dtype) for side in (x, y)]
            effect = effect_on_predictions(arrays[0], arrays[1], Padding.of(self._pair.a.batch.inputs))
            figures.update({"predictions": effect} if effect else {})
        return {"output": output_name(path), **figures}

    def _exceeds(self, noise: SketchBudget, *, floats_only: bool = False) -> bool:
        in_part = replace(noise, floor=max(noise.floor, PART_FLOOR))
        parts = (part for path in self._unequal for part in self._small_parts(path))
        whole = (gap for gap in self._unequal.values() if gap.inexact or not floats_only)
        return any(map(noise.exceeded, whole)) or any(map(in_part.exceeded, parts))

    def agrees_in_float64(self) -> bool:
        return not self._exceeds(gaps.same_formula(self._pair))

    def exceeds_own_rounding(self, *, floats_only: bool = False) -> bool:
        return self._exceeds(self._own_rounding, floats_only=floats_only)

    @cached_property
    def _own_rounding(self) -> SketchBudget:
        wide = all(side.has_float64 for side in self._pair.sides)
        return gaps.own_rounding(self._pair, wide=wide, known=rounding_is_known(self))

    def float64_doubt(self) -> str | None:
        """Neither trace can round its constants as the other did, nor measure what that does."""
        a, b = self._pair.sides
        narrow = max(unit_roundoff(a.dtype), unit_roundoff(b.dtype)) > FLOAT32_UNIT
        if not (narrow and self._exceeds(gaps.rounded_constants(self._pair))):
            return None
        if a.batch.partly_native or b.batch.partly_native:
            return "part of a model does not run in float64"
        return f"one model is {a.dtype} and the other {b.dtype}" if self.is_cast else None

    # Experiments

    def self_disagreement(self) -> Result | None:
        unsteady = listing(side.name for side in self._pair.sides if not side.batch.repeatable)
        why = f"the model of {unsteady} gave two results under one seed; stillsame check finds out why"
        return Result("inconclusive", why) if unsteady else None

    def emulated_rounding(self) -> dict[str, float] | None:
        """It was recorded only for the outputs whose rounding is large."""
        a, b = (side.batch.emulated_rounding for side in self._pair.sides)
        usual = {path: sum(own or 0.0 for own in gap.rounding) for path, gap in self._unequal.items()}
        known = {p: a.get(p, 0.0) + b.get(q, 0.0) for p, q in self.paths.items() if p in a or q in b}
        return {**usual, **known} if known else None

    @cached_property
    def _worse(self) -> int:
        a, b = (max((gap.relative for gap in self.rounding(side).values()), default=0.0) for side in SIDES)
        return int(b >= a)

    def casts_explain(self) -> bool:
        """No recorded run takes out a cast and nothing else, so the side that casts must round far worse."""
        worse, better = self._pair.sides[self._worse], self._pair.sides[1 - self._worse]
        noise = gaps.better_rounding(self._pair, 1 - self._worse)
        own = (replace(gap, native=gap.rounding[self._worse] or 0) for gap in self._unequal.values())
        casts = set(worse.batch.narrow_casts) - set(better.batch.narrow_casts)
        return bool(casts) and not self.is_cast and any(map(noise.exceeded, own))

    def fused_paths_explain(self) -> bool:
        """The run that recorded the layers had fused and compiled paths off."""
        if not all(side.has_float64 for side in self._pair.sides) or self.is_cast:
            return False
        noise, plain = (
            gaps.better_rounding(self._pair, 1 - self._worse),
            self._pair.sides[self._worse].batch.layers[0],
        )

        def agrees(path: str) -> bool:
            made = list(self._values(path))
            made[self._worse] = plain.outputs.get((path, self.paths[path])[self._worse], made[self._worse])
            x, y = made
            return isinstance(x, Value) and isinstance(y, Value) and not noise.exceeded(apart(x, y, "any"))

        return any(map(noise.exceeded, self._unequal.values())) and all(map(agrees, self._unequal))

    def flip(self, side: SideName) -> Flip | None:
        flip = self._sides[side].batch.flip
        left = flip.left if flip else {}
        return flip and replace(
            flip, left={p: left[own] for p in self.paths if (own := self._own(side, p)) in left}
        )

    # The place and the cause

    def changed_formula(self) -> Result | None:
        formula, constants = gaps.same_formula(self._pair), gaps.rounded_constants(self._pair)
        # A change can fade to the size of rounding on its way out, and still be plain at its own layer.
        if (found := self._located(constants)) or self._exceeds(constants):
            return self._differs(found or self._located(formula))
        found = [] if any(side.batch.partly_native for side in self._pair.sides) else self._located(formula)
        return (
            self._differs(found[:1])
            if found and is_explained(self._pair, found[0], by_weights=False)
            else None
        )

    @cached_property
    def _beyond_own_rounding(self) -> list[Divergence]:
        return self._located(self._own_rounding)

    def explained_change(self) -> Result | None:
        found = self._beyond_own_rounding
        # Where one side has fewer weights, some were folded into others, which must then differ.
        a, b = (
            sum(v.size for held in side.trace.attributes for v in held.tensors.values())
            for side in self._pair.sides
        )
        return (
            self._differs(found) if found and is_explained(self._pair, found[0], by_weights=a == b) else None
        )

    def located_change(self) -> Result:
        return self._differs(self._beyond_own_rounding)

    def start_of_gap(self) -> str | None:
        if not (found := self._beyond_own_rounding):
            return None
        return (
            f"; it starts as {scientific(found[0].link.size)} at {found[0].ours.key.path or 'the top level'}"
        )

    def blamed(self, fault: Fault) -> Result:
        if fault.nature == "dtype":
            where = _maker(self._pair, (fault.evidence["a"], fault.evidence["b"]))
            return Result.of([replace(fault, where=where)], self.labels)
        fault.evidence = {**self.figures(), **fault.evidence, "graph": None}
        source, by_cast = None, fault.evidence["narrow_casts"] and not fault.evidence["overflow"]
        if found := divergences(self._pair, gaps.better_rounding(self._pair, 1 - SIDES.index(fault.side))):
            layer = found[0].ours
            fault.where, source, fault.evidence["layer_type"] = layer.key.path, layer.source, layer.layer_type
        fault.confirmed = not by_cast  # the runs that undo the other causes are in the traces
        (finding,) = Result.of([fault], self.labels).findings
        if by_cast:
            finding.evidence["proof"] = (
                "in float64, which takes out the cast and all other rounding, they agree"
            )
        return Result("differs", findings=[replace(finding, source=source)])

    def _located(self, noise: SketchBudget) -> list[Divergence]:
        pair = self._pair
        if len({len(side.batch.layers) > 1 for side in pair.sides}) > 1:
            return []
        other_shapes = any(math.isinf(gap.distance) and not gap.size for gap in self.gaps.values())
        return divergences(
            pair, replace(noise, layouts="equal") if other_shapes and not pair.ported else noise
        )

    def _differs(self, found: list[Divergence]) -> Result:
        first, *rest = findings_for(self._pair, found) or [self._unplaced()]
        evidence, exhibit = {**self.figures(), **first.evidence}, exhibit_of(self._pair, first.where)
        return Result("differs", findings=[replace(first, evidence=evidence, exhibit=exhibit), *rest])

    def _unplaced(self) -> Finding:
        pair, (finding,) = self._pair, Result.of([Fault("remainder", None)], self.labels).findings
        for path, gap in self._unequal.items():
            x, y = self._values(path)
            if not gap.size and math.isinf(gap.native):
                message = f"{path or 'the output'} is {x} in {pair.a.name} and {y} in {pair.b.name}"
                return replace(finding, message=message, fix="Make both return the same.")
        if bare := [side.name for side in pair.sides if len(side.batch.layers) == 1]:
            message = (
                f"the outputs differ by more than rounding, and {listing(bare)} holds no layers to look in"
            )
            finding = replace(finding, message=message)
        return replace(finding, fix="Run compare on the two models: it can look inside them.")


def _layouts(pair: Pair, a: Value, b: Value) -> Layouts:
    """Between two runs of one program, a transposed result is a fault. In a port it is the convention."""
    orders = channel_orders(len(a.shape)) if pair.ported else []
    if pair.rearranged and len(a.shape) > 1 and a.shape != b.shape:
        orders.append((1, 0, *range(2, len(a.shape))))
    return "any" if any(tuple(a.shape[axis] for axis in order) == b.shape for order in orders) else "equal"


def _paths(pair: Pair) -> dict[str, str]:
    """Outputs under one path; then the remaining tensors, in order. Across frameworks, by nearness."""
    a, b = pair.a.batch.outputs, pair.b.batch.outputs
    shapes = ({path: getattr(leaf, "shape", ()) for path, leaf in side.items()} for side in (a, b))
    in_caches, cached = paired_across_layouts(*shapes)
    a, b = ({path: leaf for path, leaf in side.items() if path not in cached} for side in (a, b))
    paths = {**{path: path for path in a if path in b}, **in_caches}
    spare = {path: leaf for path, leaf in b.items() if path not in a and isinstance(leaf, Value)}
    for path, x in a.items():
        if path not in paths and isinstance(x, Value):
            gaps = {p: apart(x, y, _layouts(pair, x, y)) for p, y in spare.items() if y.inexact == x.inexact}
            if fitting := {other: gap.native for other, gap in gaps.items() if gap.size}:
                # An export keeps the order of the outputs, so two that have changed places are a fault.
                exported = pair.a.trace.exported or pair.b.trace.exported
                in_order = exported or not pair.other_framework
                paths[path] = next(iter(fitting)) if in_order else min(fitting, key=fitting.__getitem__)
                del spare[paths[path]]
    return paths


def _maker(pair: Pair, dtypes: tuple[str, str]) -> str:
    """The first innermost layer that gives these two dtypes."""
    theirs = {layer.key: layer for layer in pair.b.batch.layers}
    where = pair.a.batch.layers[0]
    for layer in pair.a.batch.layers:
        other = theirs.get(layer.key)
        if other and layer.parent is where:
            shown = [
                any((x.dtype, ys[p].dtype) == dtypes for p, x in xs.items() if p in ys)
                for xs, ys in ((layer.inputs, other.inputs), (layer.outputs, other.outputs))
            ]
            where = layer if shown == [False, True] else where
    return where.key.path
