"""Experiments on one model, held against a recorded run of the other."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from stillsame.comparison.by_name.attributes import differing_attributes
from stillsame.comparison.noise import NoiseBudget, Part, roots
from stillsame.comparison.side import Side
from stillsame.core.capabilities import state_of
from stillsame.core.padding import Padding
from stillsame.core.run import ROOT, CallKey, CallPair, Run, align_by_name
from stillsame.core.runner import NATIVE, Edits, Plan
from stillsame.core.state import AttributePair, ModelState
from stillsame.core.values import Array, Tree, paired_paths, within

_MOST_LISTED = 10


class Experiment:
    def __init__(self, a: Side, b: Side, plan: Plan, noise: NoiseBudget) -> None:
        self.a, self.b, self.noise = a, b, noise
        self.plan = replace(plan, layers=True)
        self.reference = a.baseline(plan, layers=True)
        self.start = b.baseline(plan, layers=True)
        self.harmless: set[int] = set()
        """Recorded inputs of `a`, by id, that differ in `b` to no effect, such as a mask's fill value."""
        self.prefixes = "", ""
        """What a wrapper puts before the layers' names on each side, once that was looked for."""

    @cached_property
    def differences(self) -> list[AttributePair]:
        return self.differences_in("")

    @cached_property
    def states(self) -> tuple[ModelState, ModelState]:
        return state_of(self.a.runner), state_of(self.b.runner)

    @cached_property
    def other_settings(self) -> list[AttributePair]:
        """The public ones that both sides have, with other values."""
        a, b = (
            replace(state, attributes={p: x for p, x in state.attributes.items() if x.role == "setting"})
            for state in self.states
        )
        pairs = (pair for pair in differing_attributes(a, b) if pair.a and pair.b)
        return [pair for pair in pairs if "._" not in f".{pair.attribute.name}"]

    def differences_in(self, module: str) -> list[AttributePair]:
        a, b = self.a.runner, self.b.runner
        x, y = (
            replace(
                state,
                attributes={p: held for p, held in state.attributes.items() if within(held.module, module)},
            )
            for state in self.states
        )
        pairs = differing_attributes(x, y, self.plan.round_to)
        # An exporter drops settings and hooks, so what one side lacks says nothing then.
        return [pair for pair in pairs if pair.a and pair.b] if a.info.exported or b.info.exported else pairs

    def run(self, edits: Edits) -> Run:
        return self.b.run(replace(self.plan, edits=edits))

    def closes(self, run: Run) -> bool:
        return self.noise.closes(roots(self.reference, self.start), roots(self.reference, run))

    def proves(self, edits: Edits, run: Run) -> bool:
        """To make `b` give NaN as `a` does proves little, so then `a` must be mended with what `b` has."""
        if not self.closes(run) or not _is_all_nan(self.reference) or _is_all_nan(self.start):
            return self.closes(run)
        pairs = [CallPair(pair.b, pair.a, []) for pair in self.aligned(self.start).walk()]
        back = Edits(
            tuple(AttributePair(pair.b, pair.a) for pair in edits.attributes),
            {p.b.key: reference_values(p, "inputs") for p in pairs if p.a.key in edits.feed},
            {p.b.key: reference_values(p, "outputs") for p in pairs if p.a.key in edits.swap},
        )
        return not self.noise.differ(roots(self.a.run(replace(self.plan, edits=back)), self.start))

    def inputs_equal(self, pair: CallPair) -> bool:
        """Measured: there are tensors among the inputs, each has a counterpart, and they agree."""
        a, b = (_tensors(call.inputs) for call in (pair.a, pair.b))
        return 0 < len(a) == len(b) == len(list(paired_paths(a, b))) and not self.other_inputs(pair)

    def other_layers_differ(self) -> bool:
        """Some innermost layer with equal weights on both sides makes other results of equal inputs."""
        changed = [pair.attribute.module for pair in self.differences if pair.attribute.holds_tensors]
        weighted = [
            {held.module for held in state.attributes.values() if held.saved} for state in self.states
        ]
        changed += weighted[0] ^ weighted[1]
        leaves = [
            pair
            for pair in self.aligned(self.start).walk()
            if not pair.children and not any(within(module, pair.a.key.path) for module in changed)
        ]
        fed = self.run(Edits(feed={pair.b.key: reference_values(pair, "inputs") for pair in leaves})).calls()
        again = (CallPair(pair.a, fed[pair.b.key], []) for pair in leaves if pair.b.key in fed)
        return any(self.noise.differ(pair) and not self.other_inputs(pair) for pair in again)

    def aligned(self, run: Run) -> CallPair:
        return align_by_name(self.reference, run, self.prefixes)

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


def _tensors(tree: Tree) -> Tree:
    return {path: leaf for path, leaf in tree.items() if isinstance(leaf, Array) and leaf.data.ndim}


def _is_all_nan(run: Run) -> bool:
    floats = [leaf.data for leaf in run.outputs.values() if isinstance(leaf, Array) and leaf.inexact]
    return any(data.size and np.isnan(data).all() for data in floats)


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


def added_errors(a: Side, b: Side, padding: Padding) -> list[dict[str, Any]]:
    """Each innermost matched layer of `b` is fed the inputs that it has in `a`, so its gap is its own."""
    reference = a.baseline(NATIVE, layers=True)
    pairs = align_by_name(reference, b.baseline(NATIVE, layers=True)).walk()
    innermost = [pair for pair in pairs if not pair.children and pair.a.key.path]
    feed = {pair.b.key: reference_values(pair, "inputs") for pair in innermost}
    fed = b.run(Plan(layers=True, edits=Edits(feed=feed))).calls()
    errors: dict[str, float] = {}
    for pair in (pair for pair in innermost if pair.b.key in fed):
        x, y = pair.a.outputs or {}, fed[pair.b.key].outputs or {}
        for gap in (padding.gap(x[path], y[other]).relative for path, other in paired_paths(x, y)):
            if 0 < gap < math.inf:
                errors[pair.a.key.path] = max(errors.get(pair.a.key.path, 0.0), gap)
    ranked = sorted(errors, key=errors.__getitem__, reverse=True)
    return [{"where": path, "error": errors[path]} for path in ranked[:_MOST_LISTED]]
