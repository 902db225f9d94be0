"""Sides that show only their outputs, or work in a narrow precision: which rules they get."""

from __future__ import annotations

from dataclasses import replace

from stillsame.comparison.evidence import SIDES, SideName
from stillsame.comparison.live.measurements import Measurements
from stillsame.comparison.live.places import Places
from stillsame.comparison.noise import PART_FLOOR, NoiseBudget
from stillsame.comparison.result import Result
from stillsame.comparison.twin.black_box import BlackBox
from stillsame.core.runner import NATIVE, Perturbation, Plan
from stillsame.core.values import NARROW_DTYPES

# However little noise is measured at a layer, it may have the outputs' allowance divided by this.
_NARROW_FLOOR = 30


class BlackBoxes:
    def __init__(self, live: Measurements) -> None:
        self._live, self._places = live, Places(live)

    def _precision(self, name: SideName) -> str | None:
        """What a side is said or seen to work in, unless its float64 run will account for that."""
        side, dtype = self._live.sides[name], self._live.dtypes[name]
        if name in self._live.black_boxes:
            made = {output.dtype for output in self._live.outputs[name].values() if output.inexact}
            return side.precision or next((own for own in NARROW_DTYPES if own in (dtype, *made)), None)
        if side.precision not in (None, "float32") and (
            side.precision != dtype or self._live.is_native(name)
        ):
            return side.precision
        return dtype if self._is_16_bit_file(name) and self._live.exact(name).failure else None

    def _is_16_bit_file(self, name: SideName) -> bool:
        info = self._live.sides[name].runner.info
        return self._live.two_models and info.dtype in NARROW_DTYPES and info.exported and not info.layers

    def by_outputs_alone(self) -> Result | None:
        narrow = [name for name in SIDES[::-1] if self._live.two_models and self._precision(name)]
        if (name := next(iter([*narrow, *self._live.black_boxes]), None)) is None:
            return None
        box = BlackBox(self._live, self._live.sides, name, precision := self._precision(name))
        if not box.has_numbers:
            return None
        is_open = box.other not in (*self._live.black_boxes, *narrow)
        near = (
            precision in (None, "float32")
            or max(gap.relative for gap in self._live.gaps.values()) < PART_FLOOR
        )
        if is_open and near and (result := box.within_float32(self._live.exact(box.other))):
            return result
        result = box.judged(reference_is_open=is_open)
        return result if result.agrees else self._live.self_disagreement() or self._with_place(result)

    def change_within_rounding(self) -> Result | None:
        name = next((name for name in SIDES if self._is_16_bit_file(name)), None)
        if name is None or not self._live.is_cast or self._live.agrees_in_float64():
            return None
        box = BlackBox(self._live, self._live.sides, name, self._live.dtypes[name])
        result = box.by_twin() if box.has_numbers else None
        return self._with_place(result) if result and result.findings else None

    def _with_place(self, result: Result) -> Result:
        """Where no known slip fits, a side that shows its layers or operators may tell the place."""
        unexplained = any(finding.kind == "unexplained" for finding in result.findings)
        if not unexplained or not result.resolution or self._live.black_boxes:
            return result
        notes = list(self._live.notes)
        faults = self._places.located(NATIVE, self._narrow_noise(result.resolution))
        if not faults or not faults[0].where:
            self._live.notes[:] = notes
            return result
        return replace(self._places.result(faults), resolution=result.resolution)

    def _narrow_noise(self, allowed: float) -> NoiseBudget:
        """For finding the place: each layer's share of the noise, scaled to what the outputs may have.

        Small channels are left out, as 16 bits may keep no digit of them.
        """
        noise = NoiseBudget(self._live.padding, allowed / _NARROW_FLOOR, parts=False)
        exact = Plan("float64")
        moved = replace(exact, perturbation=Perturbation(0, results=True))
        for name, side in self._live.sides.items():
            if side.runner.info.exported or (still := side.baseline(exact, layers=True)).failure:
                continue
            again = side.run(replace(moved, layers=True))
            if gap := max(
                (gap.relative for gap in self._live.gaps_between(still, again).values()), default=0.0
            ):
                noise.add_noise(name, still, again, allowed / gap)
                noise.sources[name].append(((exact, moved), allowed / gap))
                return noise
        return NoiseBudget(self._live.padding, floor=allowed, parts=False)
