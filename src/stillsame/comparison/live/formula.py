"""A gap that stays in float64: is it a change, or constants and weights that one side rounded in advance?"""

from __future__ import annotations

from stillsame.comparison import islands
from stillsame.comparison.by_name.experiment import Experiment
from stillsame.comparison.evidence import SIDES
from stillsame.comparison.live.measurements import Measurements
from stillsame.comparison.live.places import Places
from stillsame.comparison.noise import FLOAT32_UNIT, PART_FLOOR, ROUNDING_SLACK, NoiseBudget, roots
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import state_of
from stillsame.core.runner import NATIVE, Perturbation
from stillsame.core.values import Array, unit_roundoff
from stillsame.wording import scientific

# A perturbation moves each constant by a full unit, over twice what rounding it does on average.
_PERTURBATION_SLACK = 4
_PERTURBATIONS = 3
_MERGING_SLACK = 2
_REROUNDING_SLACK = 0.75
# A gap this many times past its allowance needs no second measurement of the noise.
_BEYOND_DOUBT = 1e3
_FLOAT64_SLACK = ROUNDING_SLACK * unit_roundoff("float64") / FLOAT32_UNIT


class Float64Gap:
    def __init__(self, live: Measurements) -> None:
        self._live, self._places = live, Places(live)

    def change(self) -> Result | None:
        noise = NoiseBudget(self._live.padding)
        self._live.held_against = noise, self._live.float64
        a, b = self._live.sides.values()
        if a.runner is not b.runner:  # else no second run could measure noise
            self._allow_for_constants(noise)
            if 0 < noise.largest(self._live.exact_pair) < FLOAT32_UNIT:  # cancellation reaches float64 too
                self._live.add_perturbed(noise, Perturbation(0, results=True), _FLOAT64_SLACK)
            if not noise.differ(self._live.exact_pair):
                if self._repeats_in_float64():
                    return self._beside_islands()
                noise = NoiseBudget(self._live.padding)
            elif self._merging_explains():
                return None
        faults = self._places.located(self._live.float64, noise)
        vague = not self._live.quantised and any(fault.nature != "state" for fault in faults)
        if vague and islands.island_unit(*map(self._live.exact, SIDES)) > FLOAT32_UNIT:
            cause = islands.cause_beside_islands(self._without_allowance(), self._rerounding, noise)
            faults = [cause] if cause else faults
        if real := [fault for fault in faults if fault.nature != "tie"]:
            return self._places.result(real)
        place = faults[0].where or "the top level"
        return Result(
            "rounding", notes=[f"A near-tie at {place} flips on rounding alone. No layer is at fault."]
        )

    def _beside_islands(self) -> Result | None:
        runs = [self._live.exact(side, layers=True) for side in SIDES]
        if not islands.islands_of(*runs):
            return None
        fault, notes = islands.change_beside_islands(self._without_allowance(), self._rerounding)
        self._live.notes += notes
        return self._places.result([fault]) if fault else None

    def _without_allowance(self) -> Experiment:
        return self._places.experiment(
            self._live.float64, NoiseBudget(self._live.padding, floor=PART_FLOOR / 100)
        )

    def _rerounding(self) -> NoiseBudget:
        noise = NoiseBudget(self._live.padding)
        self._live.add_perturbed(noise, Perturbation(0), _REROUNDING_SLACK)
        return noise

    def _merging_explains(self) -> bool:
        """One side has fewer 16-bit weights, as after merging an adapter, and rounding them gives the gap."""
        dtype, (a, b) = self._live.dtypes["a"], (self._live.exact(side).arithmetic for side in SIDES)
        if self._live.is_cast or unit_roundoff(dtype or "float32") <= FLOAT32_UNIT:
            return False
        held = {name: _saved_values(side) for name, side in self._live.sides.items()}
        if held["a"] == held["b"] or not (
            all(held.values()) and a.constants - b.constants and b.constants - a.constants
        ):
            return False
        noise = NoiseBudget(self._live.padding)
        self._live.add_perturbed(
            noise, Perturbation(1, a.constants & b.constants, dtype=dtype), _MERGING_SLACK
        )
        if noise.differ(self._live.exact_pair) or not self._repeats_in_float64():
            return False
        if self._without_allowance().other_layers_differ():
            return False
        self._live.held_against = noise, self._live.float64
        merged, other = map(self._live.labels.name, sorted(held, key=held.__getitem__))
        size = scientific(max(gap.relative for gap in self._live.float64_gaps().values()))
        self._live.notes.append(
            f"{merged} holds fewer weights than {other}: some were merged or folded, and rounded to "
            f"{dtype}. The merge's rounding moves the outputs by {size}, and a mistake of that size in those "
            "weights would be missed. To rule one out, compare a merge made in float32."
        )
        return True

    def _repeats_in_float64(self) -> bool:
        """Or what was measured as the effect of rounding is the model's own randomness."""
        twice = (
            roots(self._live.exact(name), side.run(self._live.float64))
            for name, side in self._live.sides.items()
        )
        return not any(map(NoiseBudget(self._live.padding, floor=FLOAT32_UNIT).differ, twice))

    def _allow_for_constants(self, noise: NoiseBudget) -> None:
        """Measure what it would do to round the constants that only one side has, as folding does."""
        a, b = (self._live.exact(side, layers=True).arithmetic for side in SIDES)
        if a.partly_native or b.partly_native:
            self._live.with_rounding(noise, NATIVE)
        else:
            noise.ceilings = {path: self._live.most_folding_explains(path) for path in self._live.gaps}
        for trial in range(_PERTURBATIONS):
            self._live.add_perturbed(
                noise, Perturbation(trial, a.constants & b.constants), _PERTURBATION_SLACK
            )
            left = list(noise.excesses(self._live.exact_pair, "outputs"))
            limits = (
                min(_BEYOND_DOUBT * e.allowed, noise.ceilings.get(e.path_a, e.gap.distance)) for e in left
            )
            if not left or any(
                excess.gap.distance > limit for excess, limit in zip(left, limits, strict=True)
            ):
                break


def _saved_values(side: Side) -> int:
    trees = (held.read(None) for held in state_of(side.runner).attributes.values() if held.saved)
    return sum(
        leaf.data.size for tree in trees for leaf in tree.values() if isinstance(leaf, Array) and leaf.inexact
    )
