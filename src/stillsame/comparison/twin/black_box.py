"""The rules for a side that shows only its outputs, or that is said to work in a narrow precision."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from stillsame.comparison.evidence import Evidence, SideName
from stillsame.comparison.noise import (
    FLOAT32_UNIT,
    HARMFUL,
    ORDINARY_ROUNDINGS,
    ROUNDING_SLACK,
    UNMEASURED_ROUNDINGS,
    NoiseBudget,
    most_a_cast_costs,
    roots,
)
from stillsame.comparison.predictions import logits_path
from stillsame.comparison.quantisation.finding import effect, quantisation_finding
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.comparison.twin.judgement import Judgement
from stillsame.comparison.twin.observation import Observation
from stillsame.comparison.twin.reference import Reference
from stillsame.comparison.twin.twin import Twin
from stillsame.core.capabilities.emulation import Emulates
from stillsame.core.precision import precision_named
from stillsame.core.run import Run
from stillsame.core.values import NARROW_DTYPES, output_name, unit_roundoff
from stillsame.errors import StepFailed
from stillsame.report import Finding
from stillsame.report.prose import sizes
from stillsame.wording import listing

# One float16 step in a small branch leaves more than this.
_BELOW_16_BITS = unit_roundoff("float16") / 30
_FLOAT32_AGREES = 64 * FLOAT32_UNIT
_SCALED_SLACK = 4
# Of the most that a cast may cost. With no word of 16 bits on either side, only the usual is allowed for.
_USUAL_SHARE = 1 / 4


class BlackBox:
    def __init__(
        self, evidence: Evidence, sides: dict[SideName, Side], name: SideName, precision: str | None
    ) -> None:
        """`name` is the side in question. The other is the reference."""
        self._evidence, self._name, self._precision = evidence, name, precision
        self.other: SideName = "a" if name == "b" else "b"
        self._side, self._reference = sides[name], sides[self.other]
        self._sides, self._label = sides, evidence.labels.name(name)
        unequal = {path: gap.relative for path, gap in evidence.gaps.items() if gap}
        floats = {path: gap for path, gap in unequal.items() if evidence.outputs["a"][path].inexact}
        self._labels = [path for path in unequal if path not in floats]
        self._path = max(floats, key=floats.__getitem__, default=None)
        self._gap = floats[self._path] if self._path is not None else 0.0

    @property
    def has_numbers(self) -> bool:
        """Other labels alone, other shapes and NaN on one side need no precision to be judged."""
        return 0 < self._gap < math.inf

    def within_float32(self, exact: Run) -> Result | None:
        """`exact` is the reference in float64. This is all that a healthy float32 side costs."""
        noise = NoiseBudget(self._sides["a"].padding, floor=FLOAT32_UNIT)
        noise.add_noise(self.other, exact, self._reference.native, ROUNDING_SLACK)
        pair = roots(self._sides["a"].native, self._sides["b"].native)
        if exact.failure or self._evidence.unit(self.other) > FLOAT32_UNIT or noise.differ(pair):
            return None
        rounding = self._evidence.rounding(self.other).get(self._path or "")
        note = (
            f"{self._label} shows only its outputs, "
            "so their gap was compared with the other side's rounding error."
        )
        words = self._in_words(**({"rounding": rounding.relative} if rounding else {}))
        return Result("rounding", words, notes=[note], resolution=noise.resolution(pair))

    def judged(self, *, reference_is_open: bool) -> Result:
        result = self.by_twin() if reference_is_open else None
        result = result or self._by_size(reference_is_open=reference_is_open)
        if self._labels and not any(finding.kind != "quantisation" for finding in result.findings):
            names = listing(map(output_name, self._labels), 3)
            why = f"the sides differ in {names}, and rounding may have flipped a near-tie"
            return replace(result, status="inconclusive", reason=f"{why}; compare the scores alone")
        return result

    def by_twin(self) -> Result | None:
        """None if the reference cannot be a twin."""
        try:
            return self._by_twin() if isinstance(self._reference.runner, Emulates) else None
        except StepFailed as failure:
            self._evidence.notes.append(f"Could not simulate that precision on the reference: {failure}.")
            return None

    def _by_twin(self) -> Result:
        reference = Reference(self._reference.runner, [Observation.of_outputs(self._reference, self._side)])
        if self._precision is None:
            return self._in_unknown_precision(reference)
        judgement = Judgement.of(Twin(reference, self._precision))
        result = judgement.result(self._evidence.labels, self._name)
        if precision_named(self._precision).quantised and judgement.explains_all:
            result.findings.append(self._quantisation(judgement))
            return replace(result, status="differs", reason=None) if result.agrees else result
        return result

    def _quantisation(self, judgement: Judgement) -> Finding:
        a, b = self._sides["a"], self._sides["b"]
        proof = f"the other side, quantised to {judgement.precision}, moves about as far or further"
        if judgement.slip is None:
            figures = effect(a.native.outputs, b.native.outputs, a.padding, logits_path(a.native, None))
        else:  # the outputs as they are show the slip's effect too
            figures = {"output": judgement.slip.left.output, "gap": judgement.slip.left.gap}
            proof = f"this gap is left once the other finding is accounted for, and {proof}"
        finding = quantisation_finding(
            figures,
            {},
            [judgement.precision],
            confirmed=True,
            proof=proof,
            side=self._name,
            labels=self._evidence.labels,
        )
        return replace(finding, fix="If this effect is acceptable, accept quantisation.")

    def _in_unknown_precision(self, reference: Reference) -> Result:
        labels, coarsest = self._evidence.labels, Twin(reference, "bfloat16")
        in_float32 = self._agrees_in_part(reference)
        if not coarsest.sizes.healthy and not in_float32:
            return Judgement.of(coarsest).result(labels, self._name)
        finest = Judgement.of(Twin(reference, "float32"))
        too_near = self._gap < _BELOW_16_BITS and self._evidence.unit(self.other) <= FLOAT32_UNIT
        if finest.explains_all or in_float32 or too_near:
            return finest.result(labels, self._name)
        in_float16 = coarsest.sizes.gap < coarsest.sizes.noise / 3
        return self._needs_precision("float16" if in_float16 else "bfloat16")

    def _agrees_in_part(self, reference: Reference) -> bool:
        """Most values have more right digits than 16-bit arithmetic leaves."""
        agreeing = total = 0
        for observed, exact in zip(reference.observed, reference.exact, strict=True):
            x, y = (values.ravel()[:: values.size // 2**16 | 1] for values in (observed, exact))
            telling = y != np.round(y, 3)  # not a zero, or a function that has saturated
            agreeing += int((np.abs(x - y) <= _FLOAT32_AGREES * np.abs(y))[telling].sum())
            total += int(telling.sum())
        return agreeing > max(total / 2, 3)

    def _by_size(self, *, reference_is_open: bool) -> Result:
        """With no twin, only a gap far past the usual tells."""
        precision = precision_named(self._precision or "bfloat16")
        size = self._evidence.gaps[self._path or ""].size
        unit = max(precision.unit, *(_unit_of(side) for side in self._sides.values()))
        limit = most_a_cast_costs(unit, size) if unit > FLOAT32_UNIT else ORDINARY_ROUNDINGS * unit
        if self._precision is None and all(_unit_of(side) == FLOAT32_UNIT for side in self._sides.values()):
            limit = most_a_cast_costs(unit * _USUAL_SHARE, size)
        if reference_is_open and (own := self._evidence.rounding(self.other).get(self._path or "")):
            scaled = _SCALED_SLACK * own.relative * unit / self._evidence.unit(self.other)
            limit = min(limit, max(scaled, ROUNDING_SLACK * unit))
            if self._precision is None and self._gap < _BELOW_16_BITS:
                limit, precision = 0.0, precision_named("float32")
        if self._gap > limit:
            finding = Finding(
                check=self._evidence.labels.check,
                kind="unexplained",
                where=None,
                message=f"the gap is more than rounding in {precision.name} gives",
                evidence=self._figures(),
                fix="To find the layer, compare forms of the two that show their layers.",
            )
            notes = ["Cancellation was not excluded."] if self._gap < HARMFUL else []
            return Result("differs", findings=[finding], notes=notes)
        if self._gap <= UNMEASURED_ROUNDINGS * FLOAT32_UNIT and unit == FLOAT32_UNIT:
            return Result("rounding", self._in_words(), resolution=limit)
        if self._precision is None and self._gap >= _BELOW_16_BITS:
            return self._needs_precision(
                "float16" if self._gap < 4 * unit_roundoff("float16") else "bfloat16"
            )
        why = "rounding could not be measured, and may be that large. Compare with the PyTorch model"
        return Result("inconclusive", f"{self._in_words()}; {why}")

    def _needs_precision(self, likely: str) -> Result:
        option = (
            f'precision="{likely}" (--precision {likely})' if self._name == "b" else f",precision={likely}"
        )
        how = (
            f"give {option}"
            if self._name == "b"
            else f"make it the second side, or add {option} to its target"
        )
        return Result(
            "inconclusive",
            f"{self._in_words()}, which 16-bit arithmetic would explain, and {self._label} does not show "
            f"what it works in. If that is {likely}, {how}. If it is float32, the gap is a change",
        )

    def _figures(self) -> dict[str, object]:
        return {"output": output_name(self._path or ""), "gap": self._gap}

    def _in_words(self, **more: float) -> str:
        return "; ".join(sizes({**self._figures(), **more}))


def _unit_of(side: Side) -> float:
    if side.precision is not None:
        return precision_named(side.precision).unit
    dtype = side.runner.info.dtype
    return unit_roundoff(dtype) if dtype in NARROW_DTYPES else FLOAT32_UNIT
