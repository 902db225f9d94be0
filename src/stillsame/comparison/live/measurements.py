"""What running the two sides shows of their gap and their rounding. Each run is made once, if asked for."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from stillsame.comparison import islands
from stillsame.comparison.by_name.experiment import added_errors
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.evidence import SIDES, Evidence, Float64Run, Gaps, Output, SideName
from stillsame.comparison.noise import FLOAT32_UNIT, ROUNDING_SLACK, UNMEASURED_ROUNDINGS, NoiseBudget, roots
from stillsame.comparison.own_rounding import Flip, error_of, flip_in, trusted
from stillsame.comparison.predictions import effect_on_predictions, logits_path
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.blocks import BLOCK, blocks
from stillsame.core.capabilities import state_of
from stillsame.core.gap import measure
from stillsame.core.padding import Padding
from stillsame.core.parts import small_parts, worst_part, worst_slice
from stillsame.core.progress import announce
from stillsame.core.run import CallPair, Run
from stillsame.core.runner import NATIVE, Perturbation, Plan
from stillsame.core.values import (
    Array,
    Leaf,
    Opaque,
    narrower_dtype,
    output_name,
    paired_paths,
    same_leaf,
    unit_roundoff,
)
from stillsame.wording import count, listing

T = TypeVar("T")

PLAIN = Plan("plain")
# Past this many roundings a gap is likely to need its place, so the float64 runs record their layers.
_LIKELY_CHANGE = 16


class Measurements(Evidence):
    def __init__(
        self, a: Side, b: Side, labels: SideLabels, rerun: Callable[[], Result | None] | None
    ) -> None:
        """`rerun` runs the sides again to see if they repeat. None if that is known."""
        self.sides: dict[SideName, Side] = {"a": a, "b": b}
        self.rerun = rerun
        self.padding = a.padding
        self.labels = labels
        self.outputs = {
            name: {path: _described(leaf, self.padding) for path, leaf in side.native.outputs.items()}
            for name, side in self.sides.items()
        }
        self.paths = dict(paired_paths(a.native.outputs, b.native.outputs))
        self.gaps = self.gaps_between(a.native, b.native)
        self.dtypes = {"a": a.runner.info.dtype, "b": b.runner.info.dtype}
        self.renames_outputs = a.runner.info.exported or b.runner.info.exported
        self.notes = self._masked_positions()
        self.float64 = Plan("float64", round_to=narrower_dtype(*self.dtypes.values()))
        unit = max(unit_roundoff(dtype or "float32") for dtype in self.dtypes.values())
        self._likely_change = any(gap.relative > _LIKELY_CHANGE * unit for gap in self.gaps.values())
        self._rounding: dict[SideName, Gaps] = {}
        self._errors: dict[tuple[SideName, str], float] = {}
        self.recorded: Run | None = None
        self.held_against: tuple[NoiseBudget, Plan] | None = None
        """The noise that the gap was last held against, with the plan of the runs."""
        self.two_models = rerun is not None and labels.relation == "two-models" and not labels.backward
        self.states_precision = any(side.precision not in (None, "float32") for side in (a, b))

    def gaps_between(self, a: Run, b: Run) -> Gaps:
        x, y = a.outputs, b.outputs
        return {path: self.padding.gap(x[path], y[other]) for path, other in paired_paths(x, y)}

    def _masked_positions(self) -> list[str]:
        x, y, padding = self.sides["a"].native.outputs, self.sides["b"].native.outputs, self.padding
        masked = (
            (x[p], y[q], keep)
            for p, q in self.paths.items()
            if not same_leaf(x[p], y[q]) and (keep := padding.keep(x[p])) is not None
        )
        if not any(measure(leaf_a, leaf_b, ~keep) for leaf_a, leaf_b, keep in masked):
            return []
        return [f"Not compared: {count(padding.excluded, 'position')} masked by {listing(padding.masks)}."]

    def exact(self, side: SideName, *, layers: bool = False) -> Run:
        run = self.sides[side].baseline(self.float64, layers=layers or self._likely_change)
        return trusted(run, self.sides[side])

    @property
    def _native_pair(self) -> CallPair:
        return roots(self.sides["a"].native, self.sides["b"].native)

    @property
    def exact_pair(self) -> CallPair:
        return roots(self.exact("a"), self.exact("b"))

    def float64_run(self, side: SideName) -> Float64Run:
        announce("running in float64")
        run = self.exact(side)
        refusal = run.failure.error if run.failure else None
        made = run.arithmetic
        return Float64Run(refusal, made.narrow_casts, made.partly_native, bool(made.islands))

    def rounding(self, side: SideName) -> Gaps:
        if side not in self._rounding:
            self._rounding[side] = self._by_path_of_a(
                side, self.gaps_between(self.sides[side].native, self.exact(side))
            )
        return self._rounding[side]

    def _by_path_of_a(self, side: SideName, own: dict[str, T]) -> dict[str, T]:
        paths = {path: other if side == "b" else path for path, other in self.paths.items()}
        return {path: own[own_path] for path, own_path in paths.items() if own_path in own}

    def own_error(self, side: SideName, path: str) -> float:
        if (side, path) not in self._errors:
            own = self.paths[path] if side == "b" else path
            native, exact = self.sides[side].native.outputs[own], self.exact(side).outputs.get(own)
            self._errors[side, path] = math.inf if exact is None else error_of(native, exact, self.padding)
        return self._errors[side, path]

    def float64_gaps(self) -> Gaps:
        return self.gaps_between(self.exact("a"), self.exact("b"))

    def local_gap(self, path: str) -> float:
        x, y = self.sides["a"].native.outputs[path], self.sides["b"].native.outputs[self.paths[path]]
        keep = self.padding.keep(x)
        return max(worst_slice(x, y, keep), worst_part(x, y, small_parts(x, keep)))

    def figures(self, *, exact: bool = True) -> dict[str, Any]:
        """Those of the logits, if they differ, else of the output that differs most."""
        a, b = (side.native for side in self.sides.values())
        on_purpose = not exact or self.is_cast
        logits = logits_path(
            a, self.sides["a"].baseline(NATIVE, layers=True) if on_purpose else self.recorded
        )
        path = max(self.gaps, key=lambda p: (p == logits and bool(self.gaps[p]), self.gaps[p].relative))
        figures: dict[str, Any] = {"output": output_name(path), "gap": self.gaps[path].relative}
        if exact and (rounding := self.rounding("a").get(path)):
            figures["rounding"] = rounding.relative
        if exact and path in (gaps := self.float64_gaps()):
            figures["float64_gap"] = gaps[path].relative
        if logits in self.paths:
            effect = effect_on_predictions(a.outputs[logits], b.outputs[self.paths[logits]], self.padding)
            figures.update({"predictions": effect} if effect else {})
        return figures

    def agrees_in_float64(self) -> bool:
        return not NoiseBudget(self.padding).differ(self.exact_pair)

    def exceeds_own_rounding(self, *, floats_only: bool = False) -> bool:
        excesses = self.own_rounding.excesses(self._native_pair, "outputs")
        return any(not floats_only or self.outputs["a"][excess.path_a].inexact for excess in excesses)

    @cached_property
    def own_rounding(self) -> NoiseBudget:
        if all(self.exact(side).failure for side in SIDES):
            return NoiseBudget(self.padding, floor=UNMEASURED_ROUNDINGS * max(map(self.unit, SIDES)))
        return self.with_rounding(NoiseBudget(self.padding, floor=FLOAT32_UNIT), NATIVE)

    def with_rounding(
        self,
        noise: NoiseBudget,
        plan: Plan,
        *,
        slack: float = ROUNDING_SLACK,
        layers: bool = True,
        of: str = "ab",
    ) -> NoiseBudget:
        """Allow what each side's run at this precision is from its float64 run, where it has one."""
        for name, side in self.sides.items():
            if name in of and not self.exact(name).failure:
                noise.add_noise(
                    name, self.exact(name, layers=layers), side.baseline(plan, layers=layers), slack
                )
                noise.sources[name].append(((self.float64, plan), slack))
        return noise

    def add_perturbed(self, noise: NoiseBudget, perturbation: Perturbation, slack: float) -> None:
        announce("measuring what rounding can do")
        runs = {name: self.exact(name, layers=True) for name in SIDES}
        if perturbation.results or any(
            run.arithmetic.constants - perturbation.spare for run in runs.values()
        ):
            plan = replace(self.float64, perturbation=perturbation)
            for name, side in self.sides.items():
                noise.add_noise(name, runs[name], side.run(replace(plan, layers=True)), slack)
                if not (perturbation.trial or perturbation.results):
                    noise.sources[name].append(((self.float64, plan), 2 * slack))

    @property
    def quantised(self) -> bool:
        return self.exact("a").arithmetic.quantised != self.exact("b").arithmetic.quantised

    def resolution(self) -> float:
        if self.held_against is None:
            return super().resolution()
        noise, plan = self.held_against
        pair = self.exact_pair if plan.precision == "float64" else self._native_pair
        return max(noise.resolution(pair), max(map(self.unit, SIDES)) if self.is_cast else 0.0)

    def self_disagreement(self) -> Result | None:
        return self.rerun() if self.rerun else None

    def emulated_rounding(self) -> dict[str, float]:
        announce("measuring what rounding can do")
        plan = replace(self.float64, perturbation=Perturbation(0, results=True))
        moved = [
            self._by_path_of_a(n, self.gaps_between(self.exact(n), side.run(plan)))
            for n, side in self.sides.items()
        ]
        floats = (path for path in self.gaps if self.outputs["a"][path].inexact)
        distances = {path: [own[path].distance for own in moved if path in own] for path in floats}
        return {path: sum(filter(math.isfinite, own)) for path, own in distances.items()}

    @cached_property
    def _plain_runs(self) -> list[Run] | None:
        announce("running without narrow casts and fused paths")
        runs = [side.baseline(PLAIN) for side in self.sides.values()]
        return None if any(run.failure for run in runs) else runs

    def casts_explain(self) -> bool:
        return self._plain_runs_do_better(slack=2)

    def fused_paths_explain(self) -> bool:
        if self._plain_runs and any(self.exact(side).failure for side in SIDES):
            return not self.own_rounding.differ(roots(*self._plain_runs))
        return self._plain_runs_do_better(slack=ROUNDING_SLACK)

    def _plain_runs_do_better(self, *, slack: float) -> bool:
        """Honest rounding, cancellation included, stays when casts and fused paths are taken out."""
        if self._plain_runs is None:
            return False
        noise = self.with_rounding(
            NoiseBudget(self.padding, floor=FLOAT32_UNIT), PLAIN, slack=slack, layers=False
        )
        noise.add_noise("a", self.exact("a"), self.exact("b"), slack)  # folded constants
        return noise.differ(self._native_pair) and not noise.differ(roots(*self._plain_runs))

    def flip(self, side: SideName) -> Flip | None:
        announce("testing for a near-tie")
        flip = flip_in(self.sides[side], self.float64, self.exact(side))
        return flip and replace(flip, left=self._by_path_of_a(side, flip.left))

    @cached_property
    def black_boxes(self) -> list[SideName]:
        """The sides that cannot be widened and show nothing inside, `b` first."""
        names = SIDES[::-1] if self.two_models else ()
        native = (name for name in names if self.sides[name].precision or self.is_native(name))
        return [name for name in native if _shows_only_outputs(self.sides[name])]

    def is_native(self, side: SideName) -> bool:
        """A runtime that is given whole numbers is not seen to be called: its results look like constants."""
        run, native = self.exact(side), self.sides[side].native
        if run.failure or run.arithmetic.partly_native or run.arithmetic.islands:
            return True
        takes_floats = any(isinstance(x, Array) and x.inexact for x in native.root.inputs.values())
        return not takes_floats and len(run.arithmetic.constants) <= len(native.outputs)

    def most_folding_explains(self, path: str) -> float:
        """A perturbation that happens to flip a choice must not excuse everything."""
        rounding = sum(gaps[path].distance for side in SIDES if path in (gaps := self.rounding(side)))
        unit = islands.island_unit(*map(self.exact, SIDES))
        return 2 * ROUNDING_SLACK * (rounding + ROUNDING_SLACK * unit * self.gaps[path].scale)

    def costliest_layers(self) -> list[dict[str, Any]]:
        return added_errors(self.sides["a"], self.sides["b"], self.padding)


def _described(leaf: Leaf, padding: Padding) -> Output:
    if not isinstance(leaf, Array):
        return Output(str(leaf), opaque=isinstance(leaf, Opaque))
    finite = sum(int(np.count_nonzero(np.isfinite(block))) for (block,) in blocks(leaf.data, size=8 * BLOCK))
    non_finite = leaf.data.size - finite
    output = Output(str(leaf), leaf.dtype, leaf.inexact, leaf.data.size)
    if not non_finite:
        return output
    keep = padding.keep(leaf)
    judged = leaf.data if keep is None else leaf.data[np.broadcast_to(keep, leaf.data.shape)]
    if not np.isfinite(judged).any():
        non_finite = leaf.data.size  # what is finite lies in the padding
    return replace(output, non_finite=non_finite, mostly_nan=bool(np.isnan(judged).sum() > judged.size / 2))


def _shows_only_outputs(side: Side) -> bool:
    info = side.runner.info
    if info.exported and info.operators:
        return False
    state = state_of(side.runner)
    if len(state.layer_types) > 1 and info.layers and side.baseline(NATIVE, layers=True).root.children:
        return False
    return not any(held.role == "parameter" and not held.module for held in state.attributes.values())
