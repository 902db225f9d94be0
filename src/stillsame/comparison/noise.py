"""How large a gap may be, at each layer, before it is more than measured noise."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from stillsame.core.gap import Gap, measure
from stillsame.core.padding import Padding
from stillsame.core.parts import Mask, largest_element, small_parts
from stillsame.core.run import ROOT, Call, CallKey, CallPair, Run
from stillsame.core.runner import Plan
from stillsame.core.values import Array, Leaf, Opaque, Tree, paired_paths, unit_roundoff

Part = Literal["inputs", "outputs"]
_PARTS: tuple[Part, ...] = ("inputs", "outputs")

FLOAT32_UNIT = unit_roundoff("float32")
# Harmless rewrites mostly stay within twice the model's own rounding.
ROUNDING_SLACK = 8
# An ordinary model's results are off by a few roundings. Past this many, the size needs a reason.
ORDINARY_ROUNDINGS = 1000
# With fewer than two digits left, rounding that the other side avoids is a fault.
HARMFUL = 1e-2
# Outputs that share not one digit cannot vouch for a model, whatever the reason.
MEANINGLESS = 0.5
# What is allowed where no side's rounding could be measured.
UNMEASURED_ROUNDINGS = 30
# A small channel may take on the rounding of large ones, so only a gap that matters to it counts.
PART_FLOOR = ORDINARY_ROUNDINGS * FLOAT32_UNIT
# About 10,000 roundings of a float64, and 1/50,000 of one rounding of a float32.
FLOAT64_NOISE = 1e-12
# Below this many values, one measurement of their noise can be far too low by chance.
FEW_VALUES = 64
_FEW_VALUES_SLACK = 4
_ELEMENT_SLACK = 2
# Sound models of any depth lose up to some tens of roundings to a cast.
_CAST_ROUNDINGS = 64


def allowance(noise: float, gap: Gap, floor: float, ceiling: float = math.inf) -> float:
    """The distance that measured noise excuses, up to `ceiling`, and the relative gap `floor` beside it."""
    return min(noise * (_FEW_VALUES_SLACK if gap.size < FEW_VALUES else 1), ceiling) + floor * gap.scale


def most_a_cast_costs(unit: float, size: int = FEW_VALUES) -> float:
    """A lone value may lie near zero by chance, and then has a large relative error."""
    return min(max(HARMFUL, _CAST_ROUNDINGS * unit * (1 + 16 / max(size, 1) ** 2)), MEANINGLESS)


class Excess(NamedTuple):
    path_a: str
    path_b: str
    gap: Gap
    allowed: float
    in_part: bool = False


def _tree(call: Call, part: Part) -> Tree:
    return call.inputs if part == "inputs" else call.outputs or {}


_Place = tuple[str, CallKey, Part, str]


class NoiseBudget:
    def __init__(self, padding: Padding, floor: float = FLOAT64_NOISE, *, parts: bool = True) -> None:
        """Without `parts`, only whole tensors count, and no small channel or single element of one."""
        self._has_parts = parts
        self.padding = padding
        self.floor = floor
        self._samples: dict[_Place, list[tuple[Array, Leaf, float]]] = defaultdict(list)
        self._parts: dict[Array, list[Mask]] = {}
        self._parts_matter = False
        """A small part of an output differs, so those of the layers are looked at too."""
        self.sources: dict[str, list[tuple[tuple[Plan, Plan], float]]] = {"a": [], "b": []}
        """By side, the plans and slack that the noise was measured with, to measure operators likewise."""
        self.ceilings: dict[str, float] = {}
        """For the model's outputs: no measured noise excuses a larger distance."""

    def add_noise(self, side: str, run: Run, again: Run, slack: float) -> None:
        """Two runs of one side that differ by noise alone."""
        others = again.calls()
        for call in run.root.walk():
            for part in _PARTS if call.key in others else ():
                other = _tree(others[call.key], part)
                for path, leaf in _tree(call, part).items():
                    if isinstance(leaf, Array) and leaf.inexact and path in other:
                        self._samples[side, call.key, part, path].append((leaf, other[path], slack))

    def _noise(self, places: tuple[_Place, _Place], gap: Callable[[Array, Leaf], Gap]) -> float:
        """Each side's largest measurement, added up."""
        sizes = (
            [slack * gap(x, y).distance for x, y, slack in self._samples.get(place, ())] for place in places
        )
        return sum(max(filter(math.isfinite, own), default=0.0) for own in sizes)

    def _small_part(
        self, x: Leaf, y: Leaf, places: tuple[_Place, _Place], whole: Gap
    ) -> tuple[Gap, float] | None:
        """A large channel or an additive mask brings noise that would cover for all beside it."""
        if not self._has_parts or not isinstance(x, Array) or whole.distance <= FLOAT64_NOISE * whole.scale:
            return None
        if x not in self._parts:
            self._parts[x] = small_parts(x, self.padding.keep(x))
        for mask in self._parts[x]:
            gap = measure(x, y, mask)
            noise = self._noise(places, partial(_gap_within, mask, x.data.shape))
            allowed = allowance(noise, gap, max(self.floor, PART_FLOOR)) + FLOAT64_NOISE * whole.scale
            if gap.distance > allowed:
                return gap, allowed
        return self._single_element(x, y, places, whole)

    def _single_element(
        self, x: Array, y: Leaf, places: tuple[_Place, _Place], whole: Gap
    ) -> tuple[Gap, float] | None:
        """One element may be far off, and still within the noise of very many added up."""
        if whole.size < FEW_VALUES or not any(self._samples.get(place) for place in places):
            return None

        def peak(one: Array, other: Leaf) -> Gap:
            return largest_element(one, other, self.padding.keep(one))

        gap = peak(x, y)
        allowed = _ELEMENT_SLACK * self._noise(places, peak) + max(self.floor, PART_FLOOR) * gap.scale
        return (gap, allowed) if gap.distance > allowed else None

    def excesses(self, pair: CallPair, part: Part) -> Iterator[Excess]:
        a, b = _tree(pair.a, part), _tree(pair.b, part)
        at_root = pair.a.key == ROOT
        for path_a, path_b in paired_paths(a, b):
            x, y = a[path_a], b[path_b]
            if isinstance(x, Opaque) or isinstance(y, Opaque):
                continue
            if not at_root and getattr(x, "inexact", None) != getattr(y, "inexact", None):
                continue  # one thing in two spellings, such as a boolean and an additive mask
            gap = self.padding.gap(x, y)
            if not gap:
                continue
            places = ("a", pair.a.key, part, path_a), ("b", pair.b.key, part, path_b)
            floor = self.floor if isinstance(x, Array) and x.inexact else 0.0
            ceiling = self.ceilings.get(path_a, math.inf) if at_root else math.inf
            allowed = allowance(self._noise(places, self.padding.gap), gap, floor, ceiling)
            if gap.distance > allowed:
                yield Excess(path_a, path_b, gap, allowed)
            elif (at_root or self._parts_matter) and (small := self._small_part(x, y, places, gap)):
                self._parts_matter = True
                yield Excess(path_a, path_b, *small, in_part=True)

    def differ(self, pair: CallPair, part: Part = "outputs") -> bool:
        if part == "outputs" and pair.b.outputs is None:
            return True
        return any(True for _ in self.excesses(pair, part))

    def closes(self, before: CallPair, after: CallPair) -> bool:
        """The one test of a proof: the outputs now agree, and not by slipping just under the allowance."""
        if self.differ(after):
            return False
        x, y = _tree(after.a, "outputs"), _tree(after.b, "outputs")
        return all(
            self.padding.gap(x[excess.path_a], y[excess.path_b]).distance <= excess.gap.distance / 2
            for excess in self.excesses(before, "outputs")
            if not excess.in_part and excess.path_a in x and excess.path_b in y
        )

    def resolution(self, pair: CallPair) -> float:
        """The relative gap that is allowed in the model's outputs, where that is most."""
        a, b, most = _tree(pair.a, "outputs"), _tree(pair.b, "outputs"), self.floor
        for path_a, path_b in paired_paths(a, b):
            if (gap := self.padding.gap(a[path_a], b[path_b])).scale:
                places: tuple[_Place, _Place] = ("a", ROOT, "outputs", path_a), ("b", ROOT, "outputs", path_b)
                noise = self._noise(places, self.padding.gap)
                allowed = allowance(noise, gap, self.floor, self.ceilings.get(path_a, math.inf))
                most = max(most, allowed / gap.scale)
        return most

    def largest(self, pair: CallPair, part: Part = "outputs") -> float:
        return max((excess.gap.relative for excess in self.excesses(pair, part)), default=0.0)


def _gap_within(mask: Mask, shape: tuple[int, ...], x: Array, y: Leaf) -> Gap:
    return measure(x, y, mask if x.data.shape == shape else None)


def roots(a: Run, b: Run) -> CallPair:
    return CallPair(a.root, b.root, [])
