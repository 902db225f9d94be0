"""Evidence from running two models: each measurement or experiment is made once, and only if asked for."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from stillsame.comparison import islands, locate
from stillsame.comparison.by_name.experiment import Experiment, added_errors
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.evidence import SIDES, Evidence, Float64Run, Gaps, Output, SideName
from stillsame.comparison.exhibits import add_exhibits
from stillsame.comparison.fault import Fault
from stillsame.comparison.noise import (
    FLOAT32_UNIT,
    PART_FLOOR,
    ROUNDING_SLACK,
    UNMEASURED_ROUNDINGS,
    NoiseBudget,
    roots,
)
from stillsame.comparison.own_rounding import Flip, error_of, flip_in, trusted
from stillsame.comparison.predictions import effect_on_predictions, logits_path
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.comparison.twin.black_box import BlackBox
from stillsame.core.blocks import BLOCK, blocks
from stillsame.core.capabilities import after_calls, state_of
from stillsame.core.gap import measure
from stillsame.core.padding import Padding
from stillsame.core.parts import small_parts, worst_part, worst_slice
from stillsame.core.progress import announce
from stillsame.core.run import CallPair, Run
from stillsame.core.runner import NATIVE, Perturbation, Plan
from stillsame.core.values import (
    NARROW_DTYPES,
    Array,
    Leaf,
    Opaque,
    narrower_dtype,
    output_name,
    paired_paths,
    same_leaf,
    same_tree,
    unit_roundoff,
)
from stillsame.wording import count, listing, scientific

T = TypeVar("T")

_PLAIN = Plan("plain")
# Past this many roundings a gap is likely to need its place, so the float64 runs record their layers.
_LIKELY_CHANGE = 16
# A perturbation moves each constant by a full unit, over twice what rounding it does on average.
_PERTURBATION_SLACK = 4
_PERTURBATIONS = 3
_MERGING_SLACK = 2
# However little noise is measured at a layer, it may have the outputs' allowance divided by this.
_NARROW_FLOOR = 30
_REROUNDING_SLACK = 0.75
# A gap this many times past its allowance needs no second measurement of the noise.
_BEYOND_DOUBT = 1e3
_FLOAT64_SLACK = ROUNDING_SLACK * unit_roundoff("float64") / FLOAT32_UNIT


class LiveEvidence(Evidence):
    def __init__(
        self, a: Side, b: Side, labels: SideLabels, rerun: Callable[[], Result | None] | None
    ) -> None:
        """`rerun` runs the sides again to see if they repeat. None if that is known."""
        self._sides: dict[SideName, Side] = {"a": a, "b": b}
        self._rerun = rerun
        self._padding = a.padding
        self.labels = labels
        self.outputs = {
            name: {path: _described(leaf, self._padding) for path, leaf in side.native.outputs.items()}
            for name, side in self._sides.items()
        }
        self.paths = dict(paired_paths(a.native.outputs, b.native.outputs))
        self.gaps = self._gaps(a.native, b.native)
        self.dtypes = {"a": a.runner.info.dtype, "b": b.runner.info.dtype}
        self.renames_outputs = a.runner.info.exported or b.runner.info.exported
        self.notes = self._masked_positions()
        # Two models may be written differently, as a model and its copy may not.
        self._by_value = self.renames_outputs or (rerun is not None and labels.relation == "two-models")
        self._float64 = Plan("float64", round_to=narrower_dtype(*self.dtypes.values()))
        unit = max(unit_roundoff(dtype or "float32") for dtype in self.dtypes.values())
        self._likely_change = any(gap.relative > _LIKELY_CHANGE * unit for gap in self.gaps.values())
        self._rounding: dict[SideName, Gaps] = {}
        self._errors: dict[tuple[SideName, str], float] = {}
        self._recorded: Run | None = None
        self._held_against: tuple[NoiseBudget, Plan] | None = None
        """The noise that the gap was last held against, with the plan of the runs."""
        self._two_models = rerun is not None and labels.relation == "two-models" and not labels.backward
        self.states_precision = any(side.precision not in (None, "float32") for side in (a, b))

    def _gaps(self, a: Run, b: Run) -> Gaps:
        x, y = a.outputs, b.outputs
        return {path: self._padding.gap(x[path], y[other]) for path, other in paired_paths(x, y)}

    def _masked_positions(self) -> list[str]:
        x, y, padding = self._sides["a"].native.outputs, self._sides["b"].native.outputs, self._padding
        masked = (
            (x[p], y[q], keep)
            for p, q in self.paths.items()
            if not same_leaf(x[p], y[q]) and (keep := padding.keep(x[p])) is not None
        )
        if not any(measure(leaf_a, leaf_b, ~keep) for leaf_a, leaf_b, keep in masked):
            return []
        return [f"Not compared: {count(padding.excluded, 'position')} masked by {listing(padding.masks)}."]

    def _exact(self, side: SideName, *, layers: bool = False) -> Run:
        run = self._sides[side].baseline(self._float64, layers=layers or self._likely_change)
        return trusted(run, self._sides[side])

    @property
    def _native_pair(self) -> CallPair:
        return roots(self._sides["a"].native, self._sides["b"].native)

    @property
    def _exact_pair(self) -> CallPair:
        return roots(self._exact("a"), self._exact("b"))

    # Measurements

    def float64_run(self, side: SideName) -> Float64Run:
        announce("running in float64")
        run = self._exact(side)
        refusal = run.failure.error if run.failure else None
        made = run.arithmetic
        return Float64Run(refusal, made.narrow_casts, made.partly_native, bool(made.islands))

    def rounding(self, side: SideName) -> Gaps:
        if side not in self._rounding:
            self._rounding[side] = self._by_path_of_a(
                side, self._gaps(self._sides[side].native, self._exact(side))
            )
        return self._rounding[side]

    def _by_path_of_a(self, side: SideName, own: dict[str, T]) -> dict[str, T]:
        paths = {path: other if side == "b" else path for path, other in self.paths.items()}
        return {path: own[own_path] for path, own_path in paths.items() if own_path in own}

    def own_error(self, side: SideName, path: str) -> float:
        if (side, path) not in self._errors:
            own = self.paths[path] if side == "b" else path
            native, exact = self._sides[side].native.outputs[own], self._exact(side).outputs.get(own)
            self._errors[side, path] = math.inf if exact is None else error_of(native, exact, self._padding)
        return self._errors[side, path]

    def float64_gaps(self) -> Gaps:
        return self._gaps(self._exact("a"), self._exact("b"))

    def local_gap(self, path: str) -> float:
        x, y = self._sides["a"].native.outputs[path], self._sides["b"].native.outputs[self.paths[path]]
        keep = self._padding.keep(x)
        return max(worst_slice(x, y, keep), worst_part(x, y, small_parts(x, keep)))

    def figures(self, *, exact: bool = True) -> dict[str, Any]:
        """Those of the logits, if they differ, else of the output that differs most."""
        a, b = (side.native for side in self._sides.values())
        on_purpose = not exact or self.is_cast
        logits = logits_path(
            a, self._sides["a"].baseline(NATIVE, layers=True) if on_purpose else self._recorded
        )
        path = max(self.gaps, key=lambda p: (p == logits and bool(self.gaps[p]), self.gaps[p].relative))
        figures: dict[str, Any] = {"output": output_name(path), "gap": self.gaps[path].relative}
        if exact and (rounding := self.rounding("a").get(path)):
            figures["rounding"] = rounding.relative
        if exact and path in (gaps := self.float64_gaps()):
            figures["float64_gap"] = gaps[path].relative
        if logits in self.paths:
            effect = effect_on_predictions(a.outputs[logits], b.outputs[self.paths[logits]], self._padding)
            figures.update({"predictions": effect} if effect else {})
        return figures

    def agrees_in_float64(self) -> bool:
        return not NoiseBudget(self._padding).differ(self._exact_pair)

    def exceeds_own_rounding(self, *, floats_only: bool = False) -> bool:
        excesses = self._own_rounding.excesses(self._native_pair, "outputs")
        return any(not floats_only or self.outputs["a"][excess.path_a].inexact for excess in excesses)

    @cached_property
    def _own_rounding(self) -> NoiseBudget:
        if all(self._exact(side).failure for side in SIDES):
            return NoiseBudget(self._padding, floor=UNMEASURED_ROUNDINGS * max(map(self.unit, SIDES)))
        return self._with_rounding(NoiseBudget(self._padding, floor=FLOAT32_UNIT), NATIVE)

    def _with_rounding(
        self,
        noise: NoiseBudget,
        plan: Plan,
        *,
        slack: float = ROUNDING_SLACK,
        layers: bool = True,
        of: str = "ab",
    ) -> NoiseBudget:
        """Allow what each side's run at this precision is from its float64 run, where it has one."""
        for name, side in self._sides.items():
            if name in of and not self._exact(name).failure:
                noise.add_noise(
                    name, self._exact(name, layers=layers), side.baseline(plan, layers=layers), slack
                )
                noise.sources[name].append(((self._float64, plan), slack))
        return noise

    def _add_perturbed(self, noise: NoiseBudget, perturbation: Perturbation, slack: float) -> None:
        announce("measuring what rounding can do")
        runs = {name: self._exact(name, layers=True) for name in SIDES}
        if perturbation.results or any(
            run.arithmetic.constants - perturbation.spare for run in runs.values()
        ):
            plan = replace(self._float64, perturbation=perturbation)
            for name, side in self._sides.items():
                noise.add_noise(name, runs[name], side.run(replace(plan, layers=True)), slack)
                if not (perturbation.trial or perturbation.results):
                    noise.sources[name].append(((self._float64, plan), 2 * slack))

    @property
    def quantised(self) -> bool:
        return self._exact("a").arithmetic.quantised != self._exact("b").arithmetic.quantised

    def resolution(self) -> float:
        if self._held_against is None:
            return super().resolution()
        noise, plan = self._held_against
        pair = self._exact_pair if plan.precision == "float64" else self._native_pair
        return max(noise.resolution(pair), max(map(self.unit, SIDES)) if self.is_cast else 0.0)

    # Black boxes

    @cached_property
    def _black_boxes(self) -> list[SideName]:
        """The sides that cannot be widened and show nothing inside, `b` first."""
        names = SIDES[::-1] if self._two_models else ()
        native = (name for name in names if self._sides[name].precision or self._is_native(name))
        return [name for name in native if _shows_only_outputs(self._sides[name])]

    def _is_native(self, side: SideName) -> bool:
        """A runtime that is given whole numbers is not seen to be called: its results look like constants."""
        run, native = self._exact(side), self._sides[side].native
        if run.failure or run.arithmetic.partly_native or run.arithmetic.islands:
            return True
        takes_floats = any(isinstance(x, Array) and x.inexact for x in native.root.inputs.values())
        return not takes_floats and len(run.arithmetic.constants) <= len(native.outputs)

    def _precision(self, name: SideName) -> str | None:
        """What a side is said or seen to work in, unless its float64 run will account for that."""
        side, dtype = self._sides[name], self.dtypes[name]
        if name in self._black_boxes:
            made = {output.dtype for output in self.outputs[name].values() if output.inexact}
            return side.precision or next((own for own in NARROW_DTYPES if own in (dtype, *made)), None)
        if side.precision not in (None, "float32") and (side.precision != dtype or self._is_native(name)):
            return side.precision
        return dtype if self._is_16_bit_file(name) and self._exact(name).failure else None

    def _is_16_bit_file(self, name: SideName) -> bool:
        info = self._sides[name].runner.info
        return self._two_models and info.dtype in NARROW_DTYPES and info.exported and not info.layers

    def by_outputs_alone(self) -> Result | None:
        narrow = [name for name in SIDES[::-1] if self._two_models and self._precision(name)]
        if (name := next(iter([*narrow, *self._black_boxes]), None)) is None:
            return None
        box = BlackBox(self, self._sides, name, precision := self._precision(name))
        if not box.has_numbers:
            return None
        is_open = box.other not in (*self._black_boxes, *narrow)
        near = precision in (None, "float32") or max(gap.relative for gap in self.gaps.values()) < PART_FLOOR
        if is_open and near and (result := box.within_float32(self._exact(box.other))):
            return result
        result = box.judged(reference_is_open=is_open)
        return result if result.agrees else self.self_disagreement() or self._with_place(result)

    def change_within_rounding(self) -> Result | None:
        name = next((name for name in SIDES if self._is_16_bit_file(name)), None)
        if name is None or not self.is_cast or self.agrees_in_float64():
            return None
        box = BlackBox(self, self._sides, name, self.dtypes[name])
        result = box.by_twin() if box.has_numbers else None
        return self._with_place(result) if result and result.findings else None

    def _with_place(self, result: Result) -> Result:
        """Where no known slip fits, a side that shows its layers or operators may tell the place."""
        unexplained = any(finding.kind == "unexplained" for finding in result.findings)
        if not unexplained or not result.resolution or self._black_boxes:
            return result
        notes = list(self.notes)
        faults = self._located(NATIVE, self._narrow_noise(result.resolution))
        if not faults or not faults[0].where:
            self.notes[:] = notes
            return result
        return replace(self._result(faults), resolution=result.resolution)

    def _narrow_noise(self, allowed: float) -> NoiseBudget:
        """For finding the place: each layer's share of the noise, scaled to what the outputs may have.

        Small channels are left out, as 16 bits may keep no digit of them.
        """
        noise = NoiseBudget(self._padding, allowed / _NARROW_FLOOR, parts=False)
        exact = Plan("float64")
        moved = replace(exact, perturbation=Perturbation(0, results=True))
        for name, side in self._sides.items():
            if side.runner.info.exported or (still := side.baseline(exact, layers=True)).failure:
                continue
            again = side.run(replace(moved, layers=True))
            if gap := max((gap.relative for gap in self._gaps(still, again).values()), default=0.0):
                noise.add_noise(name, still, again, allowed / gap)
                noise.sources[name].append(((exact, moved), allowed / gap))
                return noise
        return NoiseBudget(self._padding, floor=allowed, parts=False)

    # Experiments

    def self_disagreement(self) -> Result | None:
        return self._rerun() if self._rerun else None

    def emulated_rounding(self) -> dict[str, float]:
        announce("measuring what rounding can do")
        plan = replace(self._float64, perturbation=Perturbation(0, results=True))
        moved = [
            self._by_path_of_a(n, self._gaps(self._exact(n), side.run(plan)))
            for n, side in self._sides.items()
        ]
        floats = (path for path in self.gaps if self.outputs["a"][path].inexact)
        distances = {path: [own[path].distance for own in moved if path in own] for path in floats}
        return {path: sum(filter(math.isfinite, own)) for path, own in distances.items()}

    @cached_property
    def _plain_runs(self) -> list[Run] | None:
        announce("running without narrow casts and fused paths")
        runs = [side.baseline(_PLAIN) for side in self._sides.values()]
        return None if any(run.failure for run in runs) else runs

    def casts_explain(self) -> bool:
        return self._plain_runs_do_better(slack=2)

    def fused_paths_explain(self) -> bool:
        if self._plain_runs and any(self._exact(side).failure for side in SIDES):
            return not self._own_rounding.differ(roots(*self._plain_runs))
        return self._plain_runs_do_better(slack=ROUNDING_SLACK)

    def _plain_runs_do_better(self, *, slack: float) -> bool:
        """Honest rounding, cancellation included, stays when casts and fused paths are taken out."""
        if self._plain_runs is None:
            return False
        noise = self._with_rounding(
            NoiseBudget(self._padding, floor=FLOAT32_UNIT), _PLAIN, slack=slack, layers=False
        )
        noise.add_noise("a", self._exact("a"), self._exact("b"), slack)  # folded constants
        return noise.differ(self._native_pair) and not noise.differ(roots(*self._plain_runs))

    def flip(self, side: SideName) -> Flip | None:
        announce("testing for a near-tie")
        flip = flip_in(self._sides[side], self._float64, self._exact(side))
        return flip and replace(flip, left=self._by_path_of_a(side, flip.left))

    # The place and the cause

    def proven_change(self) -> Result | None:
        exact = self.float64_gaps()
        gross = any(
            gap.distance > self._most_folding_explains(p) for p, gap in exact.items() if p in self.gaps
        )
        if not gross or any(self._exact(side).arithmetic.partly_native for side in SIDES):
            return None
        experiment = self._experiment(self._float64, NoiseBudget(self._padding))
        faults = locate.single_cause(experiment, name_code=self._by_value)
        return self._result(self._with_exhibits(experiment, faults)) if faults else None

    def changed_formula(self) -> Result | None:
        noise = NoiseBudget(self._padding)
        self._held_against = noise, self._float64
        if self._sides["a"].runner is not self._sides["b"].runner:  # else no second run could measure noise
            self._allow_for_constants(noise)
            if 0 < noise.largest(self._exact_pair) < FLOAT32_UNIT:  # cancellation reaches float64 too
                self._add_perturbed(noise, Perturbation(0, results=True), _FLOAT64_SLACK)
            if not noise.differ(self._exact_pair):
                if self._repeats_in_float64():
                    return self._beside_islands()
                noise = NoiseBudget(self._padding)
            elif self._merging_explains():
                return None
        faults = self._located(self._float64, noise)
        vague = not self.quantised and any(fault.nature != "state" for fault in faults)
        if vague and islands.island_unit(*map(self._exact, SIDES)) > FLOAT32_UNIT:
            cause = islands.cause_beside_islands(self._without_allowance(), self._rerounding, noise)
            faults = [cause] if cause else faults
        if real := [fault for fault in faults if fault.nature != "tie"]:
            return self._result(real)
        place = faults[0].where or "the top level"
        return Result(
            "rounding", notes=[f"A near-tie at {place} flips on rounding alone. No layer is at fault."]
        )

    def _beside_islands(self) -> Result | None:
        runs = [self._exact(side, layers=True) for side in SIDES]
        if not islands.islands_of(*runs):
            return None
        fault, notes = islands.change_beside_islands(self._without_allowance(), self._rerounding)
        self.notes += notes
        return self._result([fault]) if fault else None

    def _without_allowance(self) -> Experiment:
        return self._experiment(self._float64, NoiseBudget(self._padding, floor=PART_FLOOR / 100))

    def _rerounding(self) -> NoiseBudget:
        noise = NoiseBudget(self._padding)
        self._add_perturbed(noise, Perturbation(0), _REROUNDING_SLACK)
        return noise

    def _merging_explains(self) -> bool:
        """One side has fewer 16-bit weights, as after merging an adapter, and rounding them gives the gap."""
        dtype, (a, b) = self.dtypes["a"], (self._exact(side).arithmetic for side in SIDES)
        if self.is_cast or unit_roundoff(dtype or "float32") <= FLOAT32_UNIT:
            return False
        held = {name: _saved_values(side) for name, side in self._sides.items()}
        if held["a"] == held["b"] or not (
            all(held.values()) and a.constants - b.constants and b.constants - a.constants
        ):
            return False
        noise = NoiseBudget(self._padding)
        self._add_perturbed(noise, Perturbation(1, a.constants & b.constants, dtype=dtype), _MERGING_SLACK)
        if noise.differ(self._exact_pair) or not self._repeats_in_float64():
            return False
        if self._without_allowance().other_layers_differ():
            return False
        self._held_against = noise, self._float64
        merged, other = map(self.labels.name, sorted(held, key=held.__getitem__))
        size = scientific(max(gap.relative for gap in self.float64_gaps().values()))
        self.notes.append(
            f"{merged} holds fewer weights than {other}: some were merged or folded, and rounded to "
            f"{dtype}. The merge's rounding moves the outputs by {size}, and a mistake of that size in those "
            "weights would be missed. To rule one out, compare a merge made in float32."
        )
        return True

    def _repeats_in_float64(self) -> bool:
        """Or what was measured as the effect of rounding is the model's own randomness."""
        twice = (roots(self._exact(name), side.run(self._float64)) for name, side in self._sides.items())
        return not any(map(NoiseBudget(self._padding, floor=FLOAT32_UNIT).differ, twice))

    def _allow_for_constants(self, noise: NoiseBudget) -> None:
        """Measure what it would do to round the constants that only one side has, as folding does."""
        a, b = (self._exact(side, layers=True).arithmetic for side in SIDES)
        if a.partly_native or b.partly_native:
            self._with_rounding(noise, NATIVE)
        else:
            noise.ceilings = {path: self._most_folding_explains(path) for path in self.gaps}
        for trial in range(_PERTURBATIONS):
            self._add_perturbed(noise, Perturbation(trial, a.constants & b.constants), _PERTURBATION_SLACK)
            left = list(noise.excesses(self._exact_pair, "outputs"))
            limits = (
                min(_BEYOND_DOUBT * e.allowed, noise.ceilings.get(e.path_a, e.gap.distance)) for e in left
            )
            if not left or any(
                excess.gap.distance > limit for excess, limit in zip(left, limits, strict=True)
            ):
                break

    def _most_folding_explains(self, path: str) -> float:
        """A perturbation that happens to flip a choice must not excuse everything."""
        rounding = sum(gaps[path].distance for side in SIDES if path in (gaps := self.rounding(side)))
        unit = islands.island_unit(*map(self._exact, SIDES))
        return 2 * ROUNDING_SLACK * (rounding + ROUNDING_SLACK * unit * self.gaps[path].scale)

    def explained_change(self) -> Result | None:
        """With one side's rounding to hold it against, the size of the gap already tells."""
        if not all(self._exact(side).failure for side in SIDES) or not self.exceeds_own_rounding():
            return None
        faults = self._located(NATIVE, self._own_rounding)
        proven = faults and all(fault.nature == "state" and fault.confirmed for fault in faults)
        return self._result(faults) if proven else None

    def located_change(self) -> Result:
        return self._result(self._located(NATIVE, self._own_rounding) or [Fault("remainder", None)])

    def blamed(self, fault: Fault) -> Result:
        if fault.nature == "dtype":
            return Result.of([locate.dtype_change(self._sides["a"], self._sides["b"], fault)], self.labels)
        noise = NoiseBudget(
            self._padding, floor=ROUNDING_SLACK * self.unit(fault.side) if self.is_cast else FLOAT32_UNIT
        )
        if fault.evidence["loses_digits"]:  # only the better side rounds as it should
            self._with_rounding(noise, NATIVE, of="ab".replace(fault.side, ""))
        else:
            self._with_rounding(noise, NATIVE if fault.evidence["overflow"] else _PLAIN)
        found = next((found for found in self._located(NATIVE, noise) if found.call), fault)
        if found.nature != "state" or found.attributes[0].attribute.role == "method":
            if found.attributes and found.call:
                found.where, found.attributes = found.call.a.key.path, []
            found.explanation = None
            found.nature, found.confirmed = "arithmetic", True  # the float64 or plain run undid it
        found.side = fault.side
        found.evidence.update(fault.evidence, graph=self._sides[fault.side].native.root.layer_type)
        return self._result([found])

    def costliest_layers(self) -> list[dict[str, Any]]:
        return added_errors(self._sides["a"], self._sides["b"], self._padding)

    def _experiment(self, plan: Plan, noise: NoiseBudget) -> Experiment:
        experiment = Experiment(self._sides["a"], self._sides["b"], plan, noise)
        self._recorded, self._held_against = experiment.reference, (noise, plan)
        return experiment

    def _located(self, plan: Plan, noise: NoiseBudget) -> list[Fault]:
        experiment = self._experiment(plan, noise)
        by_value = self._by_value and not (self.quantised and experiment.start.root.children)
        faults, notes = locate.every_cause(experiment, by_value=by_value and not self._black_boxes)
        self.notes[:0] = notes
        return self._with_exhibits(experiment, faults)

    def _with_exhibits(self, experiment: Experiment, faults: list[Fault]) -> list[Fault]:
        add_exhibits(experiment, faults, NATIVE if experiment.plan.precision == "float64" else self._float64)
        return faults

    def _result(self, faults: list[Fault]) -> Result:
        figures = self.figures()
        if self.quantised and faults[0].nature == "code":
            faults[0].nature = "quantised"
        for fault in faults:
            fault.evidence = {**figures, **fault.evidence}
            if self._rerun and self.labels.relation != "two-models":
                fault.cache = _is_cache(fault, self._sides["b"])
        return Result.of(faults, self.labels)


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


def _saved_values(side: Side) -> int:
    trees = (held.read(None) for held in state_of(side.runner).attributes.values() if held.saved)
    return sum(
        leaf.data.size for tree in trees for leaf in tree.values() if isinstance(leaf, Array) and leaf.inexact
    )


def _is_cache(fault: Fault, side: Side) -> bool:
    """The attribute at fault is one that the model fills in by itself as it runs."""
    if not fault.attributes or fault.attributes[0].attribute.saved or not side.native.changed_state:
        return False
    before, path = fault.attributes[0].b, fault.attributes[0].attribute.path
    after = state_of(after_calls(side.runner, side.inputs, 1)).attributes.get(path)
    if after is None or not after.holds_tensors:
        return False
    return before is None or not same_tree(before.read(None), after.read(None))
