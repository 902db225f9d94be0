"""Experiments on one model, held against a recorded run of the other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from stillsame.comparison.by_name.attributes import differing_attributes
from stillsame.comparison.noise import NoiseBudget, Part
from stillsame.comparison.side import Side
from stillsame.core.alignment import CallPair, align_by_name
from stillsame.core.capabilities import state_of
from stillsame.core.run import ROOT, CallKey, Run
from stillsame.core.runner import Edits, Plan
from stillsame.core.state import AttributePair
from stillsame.core.values import Array, Tree, paired_paths


class Experiment:
    def __init__(self, a: Side, b: Side, plan: Plan, noise: NoiseBudget) -> None:
        self.a, self.b, self.noise = a, b, noise
        self.plan = replace(plan, layers=True)
        self.reference = a.baseline(plan, layers=True)
        self.start = b.baseline(plan, layers=True)
        self.harmless: set[int] = set()
        """Recorded inputs of `a`, by id, that differ in `b` to no effect, such as a mask's fill value."""

    @cached_property
    def differences(self) -> list[AttributePair]:
        a, b = self.a.runner, self.b.runner
        pairs = differing_attributes(state_of(a), state_of(b), self.plan.round_to)
        # An exporter drops settings and hooks, so what one side lacks says nothing then.
        return [pair for pair in pairs if pair.a and pair.b] if a.info.exported or b.info.exported else pairs

    def run(self, edits: Edits) -> Run:
        return self.b.run(replace(self.plan, edits=edits))

    def aligned(self, run: Run) -> CallPair:
        return align_by_name(self.reference, run)

    def retried(self, pair: CallPair, edits: Edits) -> CallPair | None:
        """That one call, with the edits in force. None if the model no longer got through it."""
        run = self.b.run(replace(self.plan, edits=edits, until=pair.b.key))
        call = run.calls().get(pair.b.key)
        return CallPair(pair.a, call, []) if call is not None and call.outputs is not None else None

    def agrees_with(self, pair: CallPair, edits: Edits) -> bool:
        again = self.retried(pair, edits)
        return again is not None and not self.noise.differ(again)

    def other_inputs(self, pair: CallPair) -> list[int]:
        if pair.a.key == ROOT:
            return []
        ids = (id(pair.a.inputs[excess.path_a]) for excess in self.noise.excesses(pair, "inputs"))
        return [leaf for leaf in ids if leaf not in self.harmless]

    def suspects(self, pair: CallPair, undone: set[CallKey]) -> Iterator[CallPair]:
        """Calls that make a difference out of equal inputs, innermost and earliest first.

        What a parent absorbs is harmless, as with permuted heads, so an agreeing call is not entered.
        """
        differs = self.noise.differ(pair)
        if differs or any(inner.b.key in undone for inner in pair.walk()):
            for child in pair.children:
                yield from self.suspects(child, undone)
        if differs and pair.b.key not in undone and not self.other_inputs(pair):
            yield pair


def reference_values(pair: CallPair, part: Part, *, any_shape: bool = False) -> Tree:
    """What `a` had there, under the paths that `b` uses."""
    a, b = (call.inputs if part == "inputs" else call.outputs or {} for call in (pair.a, pair.b))
    values: Tree = {}
    for path_a, path_b in paired_paths(a, b):
        x, y = a[path_a], b[path_b]
        alike = isinstance(x, Array) and isinstance(y, Array) and x.inexact == y.inexact
        if alike and (any_shape or x.data.shape == y.data.shape):  # type: ignore[union-attr]
            values[path_b] = x
    return values
