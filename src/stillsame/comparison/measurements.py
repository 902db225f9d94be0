"""The runs of two sides at each precision, and the distances between them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from stillsame.comparison.by_name.experiment import Experiment
from stillsame.comparison.by_name.search import locate
from stillsame.comparison.exhibits import add_exhibits
from stillsame.comparison.fault import Fault
from stillsame.comparison.locate import by_values
from stillsame.comparison.noise import NoiseBudget, roots
from stillsame.comparison.predictions import effect_on_predictions, logits_path
from stillsame.comparison.side import Side
from stillsame.core.alignment import CallPair
from stillsame.core.gap import Gap
from stillsame.core.padding import Padding
from stillsame.core.progress import announce
from stillsame.core.run import Run
from stillsame.core.runner import Perturbation, Plan
from stillsame.core.values import output_name, paired_paths, unit_roundoff
from stillsame.report.prose import sizes
from stillsame.wording import count, scientific

FLOAT32_UNIT = unit_roundoff("float32")
# Harmless rewrites mostly stay within twice the model's own rounding.
ROUNDING_SLACK = 8


def output_gaps(a: Run, b: Run, padding: Padding) -> dict[str, Gap]:
    x, y = a.outputs, b.outputs
    return {path: padding.gap(x[path], y[other]) for path, other in paired_paths(x, y)}


class Measurements:
    def __init__(self, a: Side, b: Side, padding: Padding, round_to: str | None, *, ports: bool) -> None:
        """`ports`: the sides may be written differently, so a fault is also looked for by values."""
        self.sides = {"a": a, "b": b}
        self.padding = padding
        self.float64 = Plan("float64", round_to=round_to)
        self.gaps = output_gaps(a.native, b.native, padding)
        self._rounding: dict[str, dict[str, Gap]] = {}
        self._recorded: Run | None = None
        self._ports = ports
        self.notes: list[str] = []

    def exact(self, name: str, *, layers: bool = False) -> Run:
        return self.sides[name].baseline(self.float64, layers=layers)

    @property
    def native_pair(self) -> CallPair:
        return roots(self.sides["a"].native, self.sides["b"].native)

    @property
    def exact_pair(self) -> CallPair:
        return roots(self.exact("a"), self.exact("b"))

    def rounding(self, name: str) -> dict[str, Gap]:
        """By the paths of `a`: how far a side's native outputs are from its own in float64."""
        if name not in self._rounding:
            native = self.sides[name].native
            own = output_gaps(native, self.exact(name), self.padding)
            paths = paired_paths(self.sides["a"].native.outputs, native.outputs)
            self._rounding[name] = {path: own[own_path] for path, own_path in paths if own_path in own}
        return self._rounding[name]

    def largest_rounding(self, name: str) -> float:
        return max((gap.relative for gap in self.rounding(name).values()), default=0.0)

    def add_rounding(
        self,
        noise: NoiseBudget,
        plan: Plan,
        *,
        slack: float = ROUNDING_SLACK,
        layers: bool = True,
        of: str = "ab",
    ) -> None:
        """Allow what each side's run at this precision is from its float64 run, where it has one."""
        for name, side in self.sides.items():
            if name in of and not self.exact(name).failure:
                noise.add_noise(
                    name, self.exact(name, layers=layers), side.baseline(plan, layers=layers), slack
                )
                noise.sources[name].append(((self.float64, plan), slack))

    def add_perturbed(
        self, noise: NoiseBudget, perturbation: Perturbation, slack: float, *, layers: bool = True
    ) -> None:
        announce("measuring what rounding can do")
        runs = {name: self.exact(name, layers=layers) for name in self.sides}
        if perturbation.results or any(
            run.arithmetic.constants - perturbation.spare for run in runs.values()
        ):
            for name, side in self.sides.items():
                perturbed = side.run(replace(self.float64, layers=layers, perturbation=perturbation))
                noise.add_noise(name, runs[name], perturbed, slack)
                if not (perturbation.trial or perturbation.results):
                    noise.sources[name].append(
                        ((self.float64, replace(self.float64, perturbation=perturbation)), 2 * slack)
                    )

    def located(self, plan: Plan, noise: NoiseBudget) -> list[Fault]:
        experiment = Experiment(self.sides["a"], self.sides["b"], plan, noise)
        self._recorded = experiment.reference
        faults = locate(experiment)
        if self._ports and not (self.quantised and experiment.start.root.children):
            faults, self.notes = by_values(experiment, faults)
        other_precision = Plan() if plan.precision == "float64" else self.float64
        add_exhibits(experiment, faults, self.sides["a"].baseline(other_precision, layers=True))
        return faults

    @property
    def quantised(self) -> bool:
        """One side alone works on quantised values."""
        return self.exact("a").arithmetic.quantised != self.exact("b").arithmetic.quantised

    def evidence(self, *, exact: bool = True) -> dict[str, Any]:
        """The figures for the logits, if they differ, else for the output that differs most.

        Without `exact`, only those that need no float64 run.
        """
        a, b = (side.native for side in self.sides.values())
        on_purpose = not exact or self.float64.round_to
        logits = logits_path(
            a, self.sides["a"].baseline(Plan(), layers=True) if on_purpose else self._recorded
        )
        path = max(self.gaps, key=lambda p: (p == logits and bool(self.gaps[p]), self.gaps[p].relative))
        evidence: dict[str, Any] = {"output": output_name(path), "gap": self.gaps[path].relative}
        if exact and (rounding := self.rounding("a").get(path)):
            evidence["rounding"] = rounding.relative
        if exact and path in (gaps := output_gaps(self.exact("a"), self.exact("b"), self.padding)):
            evidence["float64_gap"] = gaps[path].relative
        if logits in (paths := dict(paired_paths(a.outputs, b.outputs))):
            effect = effect_on_predictions(a.outputs[logits], b.outputs[paths[logits]], self.padding)
            evidence.update({"predictions": effect} if effect else {})
        return evidence

    def in_words(self, *, exact: bool = True) -> str:
        evidence = self.evidence(exact=exact)
        parts = list(sizes(evidence))
        if effect := evidence.get("predictions"):
            changed = f"{effect['changed']} of {count(effect['total'], 'top-1 prediction')} changed"
            parts.append(f"{changed}, KL divergence {scientific(effect['kl'])}")
        return "; ".join(parts)
