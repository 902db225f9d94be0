"""Keeps, of the runs that located a fault, the little that a picture or a reproduction needs."""

from __future__ import annotations

from dataclasses import replace

from stillsame.comparison.by_name.experiment import Experiment
from stillsame.comparison.fault import Fault
from stillsame.comparison.side import Side
from stillsame.core.run import ROOT, Call, CallKey
from stillsame.core.runner import NATIVE, Plan
from stillsame.core.values import Array, Tree, paired_paths
from stillsame.report.exhibit import Exhibit, LayerGap, Sample


def add_exhibits(experiment: Experiment, faults: list[Fault], other_precision: Plan) -> None:
    """`other_precision`: float64 if the experiment is native, and native if it is in float64."""
    if not faults:
        return
    counterparts = {pair.a.key: pair.b for pair in experiment.aligned(experiment.start).walk()}
    own = _at_other_precision(experiment.a, other_precision, faults)

    def gap(call: Call, others: dict[CallKey, Call]) -> float | None:
        x, y = call.outputs or {}, (others[call.key].outputs or {}) if call.key in others else {}
        floats = (
            (p, q) for p, q in paired_paths(x, y) if isinstance(x[p], Array) and isinstance(y[q], Array)
        )
        return next((experiment.noise.padding.gap(x[p], y[q]).relative for p, q in floats), None)

    def layer(call: Call) -> LayerGap:
        inside = tuple(map(layer, call.children))
        return LayerGap(call.key.path, call.layer_type, gap(call, counterparts), gap(call, own), inside)

    model = layer(experiment.reference.root)
    for fault in faults:
        fault.exhibit = Exhibit(
            model, fault.sample or _sample(experiment, fault), experiment.plan.precision == "float64"
        )


def _at_other_precision(side: Side, plan: Plan, faults: list[Fault]) -> dict[CallKey, Call]:
    """Only the plot needs this, so a run that is made for it alone stops at the last fault."""
    last = faults[-1].call
    if side.has_recorded(plan) or last is None or last.a.key == ROOT:
        return side.baseline(plan, layers=True).calls()
    whole = side.native if plan == NATIVE else side.baseline(plan)
    return {**side.run(replace(plan, layers=True, until=last.a.key)).calls(), ROOT: whole.root}


def _sample(experiment: Experiment, fault: Fault) -> Sample | None:
    if fault.call is None:
        return None
    pair, part = (fault.reached, "inputs") if fault.reached else (fault.call, "outputs")
    excesses = experiment.noise.excesses(pair, "inputs" if fault.reached else "outputs")
    for excess in excesses:
        x, y = getattr(pair.a, part)[excess.path_a], getattr(pair.b, part)[excess.path_b]
        if isinstance(x, Array) and isinstance(y, Array):
            return sample_of(fault.call.a.inputs, x, y)
    return None


def sample_of(inputs: Tree, a: Array, b: Array) -> Sample:
    arrays = {path: leaf.data for path, leaf in inputs.items() if isinstance(leaf, Array) and leaf.data.ndim}
    return Sample(arrays, a.data, b.data, in_float64=a.dtype == b.dtype == "float64")
