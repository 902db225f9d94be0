"""How large a gap may be, at each layer, before it is more than measured noise."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from stillsame.core.gap import Gap
from stillsame.core.padding import Padding
from stillsame.core.run import ROOT, Call, CallKey, CallPair, Run
from stillsame.core.runner import Plan
from stillsame.core.values import Array, Opaque, Tree, paired_paths, unit_roundoff

Part = Literal["inputs", "outputs"]
_PARTS: tuple[Part, ...] = ("inputs", "outputs")

FLOAT32_UNIT = unit_roundoff("float32")
# Harmless rewrites mostly stay within twice the model's own rounding.
ROUNDING_SLACK = 8
# An ordinary model's results are off by a few roundings. Past this many, the size needs a reason.
ORDINARY_ROUNDINGS = 1000
# What is allowed where no side's rounding could be measured.
UNMEASURED_ROUNDINGS = 30
# About 10,000 roundings of a float64, and 1/50,000 of one rounding of a float32.
FLOAT64_NOISE = 1e-12
# Below this many values, one measurement of their noise can be far too low by chance.
FEW_VALUES = 64
_FEW_VALUES_SLACK = 4


def allowance(noise: float, gap: Gap, floor: float, ceiling: float = math.inf) -> float:
    """The distance that measured noise excuses, up to `ceiling`, and the relative gap `floor` beside it."""
    return min(noise * (_FEW_VALUES_SLACK if gap.size < FEW_VALUES else 1), ceiling) + floor * gap.scale


class Excess(NamedTuple):
    path_a: str
    path_b: str
    gap: Gap
    allowed: float


def _tree(call: Call, part: Part) -> Tree:
    return call.inputs if part == "inputs" else call.outputs or {}


class NoiseBudget:
    def __init__(self, padding: Padding, floor: float = FLOAT64_NOISE) -> None:
        self.padding = padding
        self.floor = floor
        self._noise: dict[tuple[str, CallKey, Part, str], float] = {}
        self.sources: dict[str, list[tuple[tuple[Plan, Plan], float]]] = {"a": [], "b": []}
        """By side, the plans and slack that the noise was measured with, to measure operators likewise."""
        self.ceilings: dict[str, float] = {}
        """For the model's outputs: no measured noise excuses a larger distance."""

    def add_noise(self, side: str, run: Run, again: Run, slack: float) -> None:
        """Two runs of one side that differ by noise alone."""
        others = again.calls()
        measured: dict[tuple[int, int], Gap] = {}  # a layer's output is the next one's input
        for call in run.root.walk():
            for part in _PARTS if call.key in others else ():
                other = _tree(others[call.key], part)
                for path, leaf in _tree(call, part).items():
                    if not (isinstance(leaf, Array) and leaf.inexact and path in other):
                        continue
                    if (both := (id(leaf), id(other[path]))) not in measured:
                        measured[both] = self.padding.gap(leaf, other[path])
                    if math.isfinite(distance := measured[both].distance):
                        key = (side, call.key, part, path)
                        self._noise[key] = max(self._noise.get(key, 0.0), slack * distance)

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
            allowed = self._noise.get(("a", pair.a.key, part, path_a), 0.0)
            allowed += self._noise.get(("b", pair.b.key, part, path_b), 0.0)
            floor = self.floor if isinstance(x, Array) and x.inexact else 0.0
            allowed = allowance(
                allowed, gap, floor, self.ceilings.get(path_a, math.inf) if at_root else math.inf
            )
            if gap.distance > allowed:
                yield Excess(path_a, path_b, gap, allowed)

    def differ(self, pair: CallPair, part: Part = "outputs") -> bool:
        if part == "outputs" and pair.b.outputs is None:
            return True
        return any(True for _ in self.excesses(pair, part))

    def largest(self, pair: CallPair, part: Part = "outputs") -> float:
        return max((excess.gap.relative for excess in self.excesses(pair, part)), default=0.0)


def roots(a: Run, b: Run) -> CallPair:
    return CallPair(a.root, b.root, [])
