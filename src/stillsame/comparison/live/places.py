"""Asks for the place and the cause of a gap, with the noise that fits its kind."""

from __future__ import annotations

from stillsame.comparison import locate
from stillsame.comparison.by_name.experiment import Experiment
from stillsame.comparison.evidence import SIDES
from stillsame.comparison.exhibits import add_exhibits
from stillsame.comparison.fault import Fault
from stillsame.comparison.live.measurements import PLAIN, Measurements
from stillsame.comparison.noise import FLOAT32_UNIT, ROUNDING_SLACK, NoiseBudget
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import after_calls, state_of
from stillsame.core.runner import NATIVE, Plan
from stillsame.core.values import same_tree


class Places:
    def __init__(self, live: Measurements) -> None:
        self._live = live
        # Two models may be written differently, as a model and its copy may not.
        self._by_value = live.renames_outputs or (
            live.rerun is not None and live.labels.relation == "two-models"
        )

    def proven_change(self) -> Result | None:
        exact = self._live.float64_gaps()
        gross = any(
            gap.distance > self._live.most_folding_explains(p)
            for p, gap in exact.items()
            if p in self._live.gaps
        )
        if not gross or any(self._live.exact(side).arithmetic.partly_native for side in SIDES):
            return None
        experiment = self.experiment(self._live.float64, NoiseBudget(self._live.padding))
        faults = locate.single_cause(experiment, name_code=self._by_value)
        return self.result(self._with_exhibits(experiment, faults)) if faults else None

    def explained_change(self) -> Result | None:
        """With one side's rounding to hold it against, the size of the gap already tells."""
        if not all(self._live.exact(side).failure for side in SIDES) or not self._live.exceeds_own_rounding():
            return None
        faults = self.located(NATIVE, self._live.own_rounding)
        proven = faults and all(fault.nature == "state" and fault.confirmed for fault in faults)
        return self.result(faults) if proven else None

    def located_change(self) -> Result:
        return self.result(self.located(NATIVE, self._live.own_rounding) or [Fault("remainder", None)])

    def blamed(self, fault: Fault) -> Result:
        if fault.nature == "dtype":
            return Result.of(
                [locate.dtype_change(self._live.sides["a"], self._live.sides["b"], fault)], self._live.labels
            )
        noise = NoiseBudget(
            self._live.padding,
            floor=ROUNDING_SLACK * self._live.unit(fault.side) if self._live.is_cast else FLOAT32_UNIT,
        )
        if fault.evidence["loses_digits"]:  # only the better side rounds as it should
            self._live.with_rounding(noise, NATIVE, of="ab".replace(fault.side, ""))
        else:
            self._live.with_rounding(noise, NATIVE if fault.evidence["overflow"] else PLAIN)
        found = next((found for found in self.located(NATIVE, noise) if found.call), fault)
        if found.nature != "state" or found.attributes[0].attribute.role == "method":
            if found.attributes and found.call:
                found.where, found.attributes = found.call.a.key.path, []
            found.explanation = None
            found.nature, found.confirmed = "arithmetic", True  # the float64 or plain run undid it
        found.side = fault.side
        found.evidence.update(fault.evidence, graph=self._live.sides[fault.side].native.root.layer_type)
        return self.result([found])

    def experiment(self, plan: Plan, noise: NoiseBudget) -> Experiment:
        experiment = Experiment(self._live.sides["a"], self._live.sides["b"], plan, noise)
        self._live.recorded, self._live.held_against = experiment.reference, (noise, plan)
        return experiment

    def located(self, plan: Plan, noise: NoiseBudget) -> list[Fault]:
        experiment = self.experiment(plan, noise)
        by_value = self._by_value and not (self._live.quantised and experiment.start.root.children)
        faults, notes = locate.every_cause(experiment, by_value=by_value and not self._live.black_boxes)
        self._live.notes[:0] = notes
        return self._with_exhibits(experiment, faults)

    def _with_exhibits(self, experiment: Experiment, faults: list[Fault]) -> list[Fault]:
        add_exhibits(
            experiment, faults, NATIVE if experiment.plan.precision == "float64" else self._live.float64
        )
        return faults

    def result(self, faults: list[Fault]) -> Result:
        figures = self._live.figures()
        if self._live.quantised and faults[0].nature == "code":
            faults[0].nature = "quantised"
        for fault in faults:
            fault.evidence = {**figures, **fault.evidence}
            if self._live.rerun and self._live.labels.relation != "two-models":
                fault.cache = _is_cache(fault, self._live.sides["b"])
        return Result.of(faults, self._live.labels)


def _is_cache(fault: Fault, side: Side) -> bool:
    """The attribute at fault is one that the model fills in by itself as it runs."""
    if not fault.attributes or fault.attributes[0].attribute.saved or not side.native.changed_state:
        return False
    before, path = fault.attributes[0].b, fault.attributes[0].attribute.path
    after = state_of(after_calls(side.runner, side.inputs, 1)).attributes.get(path)
    if after is None or not after.holds_tensors:
        return False
    return before is None or not same_tree(before.read(None), after.read(None))
