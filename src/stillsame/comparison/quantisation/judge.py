"""Compares a quantised model with its source, by taking the quantiser out.

1. Find the weight that each quantised tensor is a rounding of (`sources.py`, `tensors.py`).
2. Have the back end put those weights in, and round no activation. What it gives is a float model, which is
   compared like any other. So a fault far smaller than the quantiser's error is still found and named.
3. Hold what was taken out against what is due: each kernel on its own input, and each range (`faults.py`).
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.pipeline import compare_sides
from stillsame.comparison.predictions import logits_path
from stillsame.comparison.quantisation import faults
from stillsame.comparison.quantisation.finding import effect, quantisation_finding
from stillsame.comparison.quantisation.sources import Source, Sources
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities.quantisation import Floats, Quantisers, Unquantised, quantisers_of
from stillsame.core.progress import announce
from stillsame.core.run import Run
from stillsame.core.runner import NATIVE
from stillsame.core.values import paired_paths
from stillsame.errors import NotApplicable, StepFailed
from stillsame.report import Finding
from stillsame.wording import count, listing, scientific

# These say nothing of the values.
_OF_FORM = ("output-structure", "output-dtype")


def compare_maybe_quantised(a: Side, b: Side, labels: SideLabels, tolerance: float | None) -> Result:
    """The usual comparison, unless just one side is quantised and there is a gap to explain."""
    if a.native.failure or b.native.failure:
        return compare_sides(a, b, labels, tolerance)
    of_a, of_b = quantisers_of(a.runner), quantisers_of(b.runner)
    quantisers = None if of_a and of_b else of_a or of_b
    if not quantisers or max(_gaps(a, a.native, b.native).values(), default=0.0) <= (tolerance or 0.0):
        return compare_sides(a, b, labels, tolerance)
    announce("taking the quantiser out")
    judge = _Judge(a, b, labels, quantisers, flipped=of_a is not None)
    try:
        return judge.result()
    except (NotApplicable, StepFailed) as refusal:
        return judge.with_quantiser_left_in(str(refusal))
    finally:
        a.forget()
        b.forget()


def _gaps(side: Side, one: Run, other: Run) -> dict[str, float]:
    x, y = one.outputs, other.outputs
    return {path: side.padding.gap(x[path], y[own]).relative for path, own in paired_paths(x, y)}


class _Judge:
    def __init__(
        self, a: Side, b: Side, labels: SideLabels, quantisers: Quantisers, *, flipped: bool
    ) -> None:
        """`flipped`: the quantised side is `a`."""
        self._a, self._b, self._labels, self._flipped = a, b, labels, flipped
        self._source, self._quantised = (b, a) if flipped else (a, b)
        self._roles = replace(labels, a=labels.b, b=labels.a) if flipped else labels
        self._quantisers = quantisers
        self._fitting: dict[str, Source] = {}
        self._misfits: dict[str, Source] = {}
        self._untraced: list[str] = []
        self._schemes: list[str] = []

    def result(self) -> Result:
        sources = Sources(self._source, self._quantisers)
        for name, read in self._quantisers.tensors.items():
            tensor = read()
            self._schemes += [tensor.scheme] * (tensor.values.ndim > 1)
            if match := sources.match(name, tensor):
                (self._fitting if match.fits else self._misfits)[name] = match.source
            elif np.ptp(tensor.values):  # a single value is the end of its own range, and so exact
                self._untraced.append(name)
        return self._taken_apart()

    def with_quantiser_left_in(self, why: str) -> Result:
        """Layers of one name still show a changed attribute. Values alone would blame every rounding."""
        proof = f"the quantiser could not be taken out, as {why}"
        found = [
            quantisation_finding(
                self._effect(), {}, self._schemes, confirmed=False, proof=proof, labels=self._roles
            )
        ]
        if self._quantised.runner.info.layers:
            usual = compare_sides(self._a, self._b, self._labels, None)
            quantised = self._quantisers.tensors
            found += [
                finding
                for finding in usual.findings
                if finding.kind in _OF_FORM or ("role" in finding.evidence and finding.where not in quantised)
            ]
        return Result("differs", findings=found)

    def _taken_apart(self) -> Result:
        put_in = _values({**self._fitting, **self._misfits})
        with self._quantisers.taken_out(put_in, self._quantised.inputs) as plain:
            # Only results count. Left as it is, a weight that no layer was seen to read shows if it matters.
            read = {name for layer in plain.layers for name in layer.tensors}
            if not read.issuperset(self._misfits):
                self._misfits = {name: source for name, source in self._misfits.items() if name in read}
                return self._taken_apart()
            rest = self._compared(plain)
        if _about_values(rest) and (doubt := self._doubt()):
            self._misfits = {}
            rest = Result("inconclusive", doubt, [f for f in rest.findings if f.kind in _OF_FORM])
        kernels = faults.wrong_kernels(plain.kernels, self._roles)
        explained = rest.status != "inconclusive" and all(f.confirmed for f in _about_values(rest))
        others = [
            *faults.other_weights(self._misfits, self._quantisers, self._roles, confirmed=explained),
            *rest.findings,
            # Before the kernels: without VNNI, clipped activations make the next 8-bit product overflow.
            *faults.unfit_ranges(plain.ranges, self._roles),
            *kernels,
        ]
        finding = self._finding(plain, others, confirmed=explained and not kernels)
        undecided = rest.status == "inconclusive"
        return replace(
            rest,
            status=rest.status if undecided else "differs",
            reason=rest.reason if undecided else None,
            findings=[finding, *others],
            notes=[*rest.notes, *self._notes(plain, rest)],
        )

    def _compared(self, plain: Unquantised) -> Result:
        side = Side(plain.runner, self._quantised.inputs)
        if side.native.failure:
            raise NotApplicable(f"the model then raises {side.native.failure.error}")
        a, b = (side, self._source) if self._flipped else (self._source, side)
        rest = compare_sides(a, b, self._labels, None)
        if any(finding.kind == "quantisation" for finding in rest.findings):
            raise NotApplicable("part of the model is quantised in an unknown way")
        return rest

    def _doubt(self) -> str | None:
        """Tensors with no sure source keep their rounding. If that explains the gap, nothing is shown."""
        doubtful = [*self._untraced, *self._misfits]
        if not doubtful:
            return None
        random, nudged = np.random.default_rng(0), {}
        for name in doubtful:
            tensor = self._quantisers.tensors[name]()
            nudged[name] = tensor.values + tensor.step * random.uniform(-0.5, 0.5, tensor.values.shape)
        kept, moved = (self._run_with({**_values(self._fitting), **more}) for more in ({}, nudged))
        due, left = (_gaps(self._quantised, kept, run) for run in (moved, self._source.native))
        if not all(gap <= faults.SIMULATION_SLACK * due.get(path, 0.0) for path, gap in left.items() if gap):
            return None
        return (
            f"{listing(doubtful, limit=3)} of {self._roles.b} could not be matched with a weight of "
            f"{self._roles.a}, and quantisation there can explain the remaining gap of "
            f"{scientific(max(left.values()))}; compare with the float model that it was quantised from"
        )

    def _run_with(self, values: Mapping[str, Floats]) -> Run:
        with self._quantisers.taken_out(values, self._quantised.inputs) as plain:
            return Side(plain.runner, self._quantised.inputs).native

    def _finding(self, plain: Unquantised, others: list[Finding], *, confirmed: bool) -> Finding:
        costs: dict[str, float] = {}
        sources = {**self._fitting, **self._misfits}
        for layer in plain.layers:
            # An exporter may have dropped the layer's name, which the source's weight still has.
            named = (sources[name].name for name in layer.tensors if name in sources)
            where = layer.where or next(named, "").removesuffix(".weight")
            is_quantisers = self._misfits.keys().isdisjoint(layer.tensors)
            costs[where] = max(costs.get(where, 0.0), layer.cost if is_quantisers else 0.0)
        proof = f"with the weights of {self._roles.a} put in and no activation rounded, "
        if not confirmed:
            proof += "not all of the gap is explained"
        elif any(finding.kind not in _OF_FORM for finding in others):
            proof += "only the other findings are left; the size and effect here include theirs"
        else:
            proof += "the outputs agree"
        return quantisation_finding(
            self._effect(),
            costs,
            self._schemes,
            confirmed=confirmed,
            proof=proof,
            labels=self._roles,
        )

    def _effect(self) -> dict[str, Any]:
        a, b = self._source, self._quantised
        logits = logits_path(a.native, None) or logits_path(a.native, a.baseline(NATIVE, layers=True))
        return effect(a.native.outputs, b.native.outputs, a.padding, logits)

    def _notes(self, plain: Unquantised, rest: Result) -> list[str]:
        notes = []
        if _about_values(rest):
            notes.append(
                f"Faults outside the quantised parts were measured with {self._roles.b} in floating point."
            )
        if clipping := [use for use in plain.ranges if use.clipped]:
            worst = max(clipping, key=lambda use: use.clipped / use.size)
            notes.append(
                f"These inputs pass the calibrated range in {count(len(clipping), 'place')}. "
                f"At {worst.where or 'the top level'}, {worst.clipped:,} of {worst.size:,} are clipped."
            )
        return notes


def _values(sources: Mapping[str, Source]) -> dict[str, Floats]:
    return {name: source.values for name, source in sources.items()}


def _about_values(result: Result) -> list[Finding]:
    return [finding for finding in result.findings if finding.kind not in _OF_FORM]
