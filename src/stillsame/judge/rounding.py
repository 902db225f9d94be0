"""Decides whether a gap between two models is rounding. docs/verdicts.md gives the reasoning."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from stillsame.backends.protocol import Nudge, Plan
from stillsame.judge.bench import Bench
from stillsame.judge.fault import Fault, Outcome
from stillsame.judge.locate import locate
from stillsame.judge.predictions import effect_on_predictions, logits_path
from stillsame.judge.side import Side
from stillsame.judge.yardstick import FLOAT64_NOISE, Yardstick, roots
from stillsame.progress import announce
from stillsame.trace.gap import Gap
from stillsame.trace.padding import Padding
from stillsame.trace.run import Run
from stillsame.trace.values import Array, output_name, paired_paths, unit_roundoff
from stillsame.wording import count, scientific

# Harmless rewrites mostly stay within twice the model's own rounding.
_ROUNDING_SLACK = 8
# A nudge moves each constant by a full unit, over twice what rounding it does on average.
_NUDGE_SLACK = 4
_NUDGE_TRIALS = 3
# A gap this many times past its allowance needs no second measurement of the noise.
_BEYOND_DOUBT = 1e3
_FLOAT32_UNIT = unit_roundoff("float32")
_FLOAT64_PER_FLOAT32 = unit_roundoff("float64") / _FLOAT32_UNIT
# Outputs that share not one digit cannot vouch for a model, whatever the reason.
_MEANINGLESS = 0.5


class Judge:
    """For two sides whose native outputs differ."""

    def __init__(self, a: Side, b: Side, padding: Padding, round_to: str | None) -> None:
        self._a, self._b, self._padding = a, b, padding
        self._sides = {"a": a, "b": b}
        self._wide = Plan("float64", round_to=round_to)
        self._gaps = self._output_gaps(a.native, b.native)
        self._recorded: Run | None = None
        self._notes: list[str] = []

    def outcome(self) -> Outcome:
        announce("running in float64")
        failed = [name for name, side in self._sides.items() if side.baseline(self._wide).failure]
        outcome = self._without_float64(failed) if failed else self._with_float64()
        for fault in outcome.faults:
            fault.evidence = {**self._evidence(), **fault.evidence}
        if outcome.status == "rounding":
            outcome.reason = self._size_sentence()
        outcome.notes += self._notes
        return outcome

    def _with_float64(self) -> Outcome:
        yardstick = self._surviving_gap()
        if yardstick is not None:
            faults = self._located(self._wide, yardstick)
            if any(fault.nature != "tie" for fault in faults):
                return Outcome("differs", faults=[fault for fault in faults if fault.nature != "tie"])
            place = faults[0].where or "the top level"
            return Outcome(
                "rounding", notes=[f"A near-tie at {place} flips on rounding alone; no layer is at fault."]
            )
        return self._judge_native_arithmetic()

    def _surviving_gap(self) -> Yardstick | None:
        """None if the gap goes in float64, or constants rounded to float32 explain what is left."""
        yardstick = Yardstick(self._padding)
        if not self._beyond(yardstick):
            return None
        runs = {name: side.baseline(self._wide, layers=True) for name, side in self._sides.items()}
        partly_native = any(run.arithmetic.partly_native for run in runs.values())
        if partly_native:
            self._add_native_noise(yardstick, self._sides, Plan())
        else:
            yardstick.ceilings = {path: self._most_folding_explains(path) for path in self._gaps}
        shared = runs["a"].arithmetic.constants & runs["b"].arithmetic.constants
        for trial in range(_NUDGE_TRIALS):
            self._add_nudged_noise(yardstick, Nudge(trial, shared), _NUDGE_SLACK)
            if not self._beyond(yardstick):
                self._notes.append(
                    "Part of the model does not run in float64, so the gap was held against the model's own rounding."
                    if partly_native
                    else "A gap is left in float64, of the size that constants rounded in advance explain."
                )
                return None
            if self._beyond(yardstick, _BEYOND_DOUBT) or self._beyond_ceilings(yardstick):
                break
        if yardstick.largest(roots(runs["a"], runs["b"])) < _FLOAT32_UNIT:  # cancellation reaches float64 too
            self._add_nudged_noise(yardstick, Nudge(0), _ROUNDING_SLACK**2 * _FLOAT64_PER_FLOAT32)
        return yardstick if self._beyond(yardstick) else None

    def _beyond(self, yardstick: Yardstick, factor: float = 1) -> bool:
        pair = roots(self._a.baseline(self._wide), self._b.baseline(self._wide))
        return any(e.gap.distance > factor * e.allowed for e in yardstick.excesses(pair, "outputs"))

    def _beyond_ceilings(self, yardstick: Yardstick) -> bool:
        gaps = self._output_gaps(self._a.baseline(self._wide), self._b.baseline(self._wide))
        return any(
            gaps[path].distance > ceiling for path, ceiling in yardstick.ceilings.items() if path in gaps
        )

    def _most_folding_explains(self, path: str) -> float:
        """A nudge that flips a choice must not excuse everything."""
        measured = sum(self._rounding(side).get(path, Gap(0.0)).distance for side in self._sides.values())
        return 2 * _ROUNDING_SLACK * (measured + _ROUNDING_SLACK * _FLOAT32_UNIT * self._gaps[path].scale)

    def _add_nudged_noise(self, yardstick: Yardstick, nudge: Nudge, slack: float) -> None:
        announce("measuring what rounded constants can do")
        for name, side in self._sides.items():
            run = side.baseline(self._wide, layers=True)
            if run.arithmetic.constants - nudge.spare:
                yardstick.add_noise(name, run, side.run(replace(self._wide, layers=True, nudge=nudge)), slack)

    def _add_native_noise(self, yardstick: Yardstick, sides: dict[str, Side], plan: Plan) -> None:
        for name, side in sides.items():
            exact, rounded = (side.baseline(p, layers=True) for p in (self._wide, plan))
            yardstick.add_noise(name, exact, rounded, _ROUNDING_SLACK)

    def _judge_native_arithmetic(self) -> Outcome:
        """The formulas agree. One side may still compute them worse than its precision demands."""
        wide = {name: side.baseline(self._wide) for name, side in self._sides.items()}
        casts = {name: run.arithmetic.narrow_casts for name, run in wide.items()}
        selects = any(run.arithmetic.selects for run in wide.values())
        if math.inf in (gap.distance for gap in self._gaps.values()) and not self._only_choices_differ(
            selects
        ):
            return self._worse_arithmetic(Plan(), overflow=True)
        errors = [self._rounding(side) for side in self._sides.values()]
        lopsided = any(
            gap.distance > _ROUNDING_SLACK * min(error.get(path, gap).distance for error in errors)
            for path, gap in self._gaps.items()
        )
        if (lopsided or any(casts.values())) and self._plain_runs_do_better(any(casts.values())):
            return self._worse_arithmetic(Plan("plain"), overflow=False)
        largest = max(gap.relative for gap in self._gaps.values())
        if selects and (lopsided or largest > _MEANINGLESS):
            self._notes.append(
                "The gap is larger than usual but goes in float64: rounding flipped a near-tie "
                "(an argmax, top-k or router), or large terms cancel. No layer is at fault."
            )
        elif largest > _MEANINGLESS:
            reason = f"the models agree in float64, but rounding alone leaves a relative gap of {scientific(largest)}"
            return Outcome("inconclusive", f"{reason}; compare them in a wider dtype")
        elif lopsided:
            self._notes.append(
                "One side rounds more than the other, as when large terms cancel; the gap goes in float64."
            )
        return Outcome("rounding")

    def _only_choices_differ(self, selects: bool) -> bool:
        """A flipped choice can change how many results there are, but it makes no NaN."""
        a, b = self._a.native.outputs, self._b.native.outputs
        pairs = [(a[x], b[y]) for x, y in paired_paths(a, b) if self._gaps[x].distance == math.inf]
        same_shape = (
            isinstance(x, Array) and isinstance(y, Array) and x.data.shape == y.data.shape for x, y in pairs
        )
        return selects and not any(same_shape)

    def _plain_runs_do_better(self, casts: bool) -> bool:
        """Rounding that is honest, cancellation included, stays when casts and fused paths are taken out."""
        announce("running without narrow casts and fused paths")
        yardstick = Yardstick(self._padding, floor=_FLOAT32_UNIT)
        errors = {}
        for name, side in self._sides.items():
            plain = side.baseline(Plan("plain"))
            if plain.failure:
                return False
            # With no cast, only the bits of two sound kernels differ, and one may be lucky.
            slack = 2 if casts else _ROUNDING_SLACK
            yardstick.add_noise(name, side.baseline(self._wide), plain, slack)
            errors[name] = self._largest_rounding(side)
        arithmetic = [side.baseline(self._wide).arithmetic.narrow_casts for side in self._sides.values()]
        if (
            casts
            and arithmetic[0] == arithmetic[1]
            and max(errors.values()) < _ROUNDING_SLACK * min(errors.values())
        ):
            return False  # both work in mixed precision, and round alike
        if not casts:
            yardstick.add_noise("a", self._a.baseline(self._wide), self._b.baseline(self._wide), 2)
        return yardstick.differ(roots(self._a.native, self._b.native))

    def _worse_arithmetic(self, honest: Plan, *, overflow: bool) -> Outcome:
        worse = max(self._sides, key=lambda name: self._largest_rounding(self._sides[name]))
        yardstick = Yardstick(self._padding, floor=_FLOAT32_UNIT)
        self._add_native_noise(yardstick, self._sides, honest)
        casts = sorted(self._sides[worse].baseline(self._wide).arithmetic.narrow_casts)
        found = [fault for fault in self._located(Plan(), yardstick) if fault.call][:1]
        fault = found[0] if found else Fault("arithmetic", None)
        if fault.nature != "state":
            fault.nature, fault.confirmed = "arithmetic", True  # the float64 or plain run undid it
        fault.side = "a" if worse == "a" else "b"
        fault.evidence.update(narrow_casts=casts, overflow=overflow)
        return Outcome("differs", faults=[fault])

    def _without_float64(self, failed: list[str]) -> Outcome:
        failure = self._sides[failed[0]].baseline(self._wide).failure
        assert failure is not None
        why = f"{'neither model runs' if len(failed) == 2 else 'one model does not run'} in float64 ({failure.error})"
        sides = {name: side for name, side in self._sides.items() if name not in failed}
        yardstick = Yardstick(self._padding, floor=_FLOAT32_UNIT)
        self._add_native_noise(yardstick, sides, Plan())
        if not sides and all(gap.distance < math.inf for gap in self._gaps.values()):
            return Outcome(
                "inconclusive", f"{self._size_sentence()}, and {why}, so rounding could not be measured"
            )
        if yardstick.differ(roots(self._a.native, self._b.native)):
            faults = self._located(Plan(), yardstick) or [Fault("remainder", None)]
            return Outcome("differs", faults=faults, notes=[f"Cancellation was not excluded: {why}."])
        if any(unit_roundoff(side.subject.dtype or "float32") > _FLOAT32_UNIT for side in sides.values()):
            return Outcome("inconclusive", f"16-bit rounding can hide a real change, and {why}")
        return Outcome("rounding", notes=[f"The gap was held against the model's own rounding alone: {why}."])

    def _located(self, plan: Plan, yardstick: Yardstick) -> list[Fault]:
        bench = Bench(self._a, self._b, plan, yardstick)
        self._recorded = bench.reference
        return locate(bench)

    def _output_gaps(self, x: Run, y: Run) -> dict[str, Gap]:
        return output_gaps(x, y, self._padding)

    def _rounding(self, side: Side) -> dict[str, Gap]:
        """By the paths of `a`: how far the side's native outputs are from its own in float64."""
        wide = side.baseline(self._wide)
        own = {} if wide.failure else self._output_gaps(side.native, wide)
        paths = paired_paths(self._a.native.outputs, side.native.outputs)
        return {path: own[own_path] for path, own_path in paths if own_path in own}

    def _largest_rounding(self, side: Side) -> float:
        return max((gap.relative for gap in self._rounding(side).values()), default=0.0)

    def _evidence(self) -> dict[str, Any]:
        logits = logits_path(self._a.native, self._recorded)
        path = (
            logits if self._gaps.get(logits or "?") else max(self._gaps, key=lambda p: self._gaps[p].relative)
        )
        assert path is not None
        evidence: dict[str, Any] = {"output": output_name(path), "gap": self._gaps[path].relative}
        if rounding := self._rounding(self._a).get(path):
            evidence["rounding"] = rounding.relative
        wide = [side.baseline(self._wide) for side in self._sides.values()]
        if not any(run.failure for run in wide) and path in (gaps := self._output_gaps(*wide)):
            evidence["float64_gap"] = gaps[path].relative
        if logits is not None:
            a, b = self._a.native.outputs, self._b.native.outputs
            other = dict(paired_paths(a, b)).get(logits, logits)
            if effect := effect_on_predictions(a.get(logits), b.get(other), self._padding):
                evidence["predictions"] = effect
        return evidence

    def _size_sentence(self) -> str:
        evidence = self._evidence()
        parts = [f"gap {scientific(evidence['gap'])} in {evidence['output']}"]
        if "rounding" in evidence:
            parts.append(f"own rounding {scientific(evidence['rounding'])}")
        if "float64_gap" in evidence:
            parts.append(f"{scientific(evidence['float64_gap'])} in float64")
        if effect := evidence.get("predictions"):
            parts.append(f"{effect['changed']} of {count(effect['total'], 'top-1 prediction')} changed")
            parts.append(f"KL divergence {scientific(effect['kl'])}")
        return "; ".join(parts)


def output_gaps(a: Run, b: Run, padding: Padding) -> dict[str, Gap]:
    x, y = a.outputs, b.outputs
    return {path: padding.gap(x[path], y[other]) for path, other in paired_paths(x, y)}
