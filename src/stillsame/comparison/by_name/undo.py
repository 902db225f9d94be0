"""Ways to undo one suspect: transplant its attributes, or stand in for its code."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from stillsame.comparison.by_name.attributes import blame_order, smallest_cure
from stillsame.comparison.by_name.experiment import Experiment, reference_values
from stillsame.comparison.fault import Fault
from stillsame.core.run import ROOT, CallKey, CallPair, Run
from stillsame.core.runner import Edits
from stillsame.core.state import AttributePair
from stillsame.core.values import same_tree, within

# Up to this many layers with other weights are a finding each; more are another checkpoint.
_MOST_SEPARATE_LAYERS = 2
# A gap that leaps this much within one layer was not inherited smoothly.
_LEAP = 1e3


@dataclass
class Undoing:
    fault: Fault
    edits: Edits
    """All edits in force, this remedy's included."""
    run: Run
    undone: set[CallKey] = field(default_factory=set)


def transplant(experiment: Experiment, suspect: CallPair, edits: Edits) -> Undoing | None:
    path = suspect.a.key.path
    left = [pair for pair in experiment.differences if pair not in edits.attributes]
    inside = [pair for pair in left if within(pair.attribute.module, path)]
    inside.sort(key=lambda pair: (pair.attribute.module != path, blame_order(pair.attribute)))
    attributes = smallest_cure(
        inside, lambda some: experiment.agrees_with(suspect, edits | Edits(tuple(some)))
    )
    if not attributes:
        return None
    called = {call.key.path for call in experiment.reference.root.walk()}
    others = [pair for pair in left if pair not in attributes]
    repeats = [
        p
        for p in others
        if any(_tied(p, s) or (p.attribute.module in called and _alike(p, s)) for s in attributes)
    ]
    widest = _with_attributes(experiment, suspect, edits, [*attributes, *repeats])
    return (
        _with_attributes(experiment, suspect, edits, attributes)
        if repeats and _spoils(experiment, widest)
        else widest
    )


def whole_checkpoint(experiment: Experiment, undoing: Undoing, edits: Edits) -> Undoing:
    """Where many more layers hold other weights, that is one cause, not one a layer."""
    fault = undoing.fault
    left = [pair for pair in experiment.differences if pair not in undoing.edits.attributes]
    tensors = [pair for pair in left if pair.attribute.holds_tensors and pair.a and pair.b]
    if not (fault.call and fault.attributes and fault.attributes[0].attribute.holds_tensors):
        return undoing
    if len({pair.attribute.module for pair in tensors}) < _MOST_SEPARATE_LAYERS:
        return undoing
    wider = _with_attributes(experiment, fault.call, edits, [*fault.attributes, *tensors])
    return undoing if _spoils(experiment, wider) else wider


def _with_attributes(
    experiment: Experiment, suspect: CallPair, edits: Edits, attributes: list[AttributePair]
) -> Undoing:
    first_of_module: dict[str, str] = {}
    for pair in attributes:
        first_of_module.setdefault(pair.attribute.module, pair.attribute.path)
    where, *also_at = first_of_module.values()
    edits |= Edits(tuple(attributes))
    return Undoing(
        Fault("state", where, suspect, attributes=attributes, also_at=also_at), edits, experiment.run(edits)
    )


def _spoils(experiment: Experiment, undoing: Undoing) -> bool:
    """A layer with other values may make up for them in its code; then they must stay as they are."""
    modules = {pair.attribute.module for pair in undoing.fault.attributes}
    touched = (pair for pair in experiment.aligned(undoing.run).walk() if pair.a.key.path in modules)
    leaves = (pair for pair in touched if not pair.children)
    return bool(undoing.run.failure) or any(
        experiment.noise.differ(p) and not experiment.other_inputs(p) for p in leaves
    )


def _tied(x: AttributePair, y: AttributePair) -> bool:
    if not (x.a and x.b and y.a and y.b) or x.a.identity is None:
        return False
    return (x.a.identity, x.b.identity) == (y.a.identity, y.b.identity)


def _alike(x: AttributePair, y: AttributePair) -> bool:
    """One attribute with the same two values, in two modules."""
    if not (x.a and x.b and y.a and y.b):
        return (
            x.attribute.name == y.attribute.name
            and (x.a is None) == (y.a is None)
            and (x.b is None) == (y.b is None)
        )
    same_name = x.a.name == y.a.name and x.a.role == y.a.role
    return same_name and all(same_tree(p.read(None), q.read(None)) for p, q in ((x.a, y.a), (x.b, y.b)))


def first_misfed_child(experiment: Experiment, suspect: CallPair) -> CallPair | None:
    return next(
        (c for c in suspect.children if experiment.other_inputs(c) and experiment.noise.differ(c)), None
    )


def inputs_are_harmless(experiment: Experiment, child: CallPair, edits: Edits) -> bool:
    """Fed the reference's inputs, the child gives just what it gave before."""
    again = experiment.retried(child, edits | Edits(feed={child.b.key: reference_values(child, "inputs")}))
    if again is None or experiment.other_inputs(again):
        return False
    return not experiment.noise.differ(CallPair(child.b, again.b, []))


def break_tie(experiment: Experiment, suspect: CallPair, edits: Edits) -> Undoing | None:
    """Given the reference's very bits where the two agreed to rounding, the suspect agrees too."""
    if not experiment.reference.arithmetic.choices:
        return None
    agreeing = [child for child in suspect.children if not experiment.noise.differ(child)]
    exact = edits | Edits(
        feed={suspect.b.key: reference_values(suspect, "inputs")},
        swap={child.b.key: reference_values(child, "outputs") for child in agreeing},
    )
    leaps = any(e.gap.distance > _LEAP * e.allowed for e in experiment.noise.excesses(suspect, "outputs"))
    if not leaps or not experiment.agrees_with(suspect, exact):
        return None
    return Undoing(Fault("tie", suspect.a.key.path, suspect), exact, experiment.run(exact), {suspect.b.key})


def swap_result(experiment: Experiment, suspect: CallPair, tree: CallPair, edits: Edits) -> Undoing:
    """Give the suspect's children the reference's inputs, and its caller the reference's output."""
    fault = Fault("code", suspect.a.key.path, suspect, first_misfed_child(experiment, suspect))
    twins = [pair for pair in tree.walk() if are_twins(pair, suspect) and experiment.noise.differ(pair)]
    fed = True
    run = experiment.run(edits | _replacing(experiment, [suspect, *twins], fed=fed))
    if run.failure:  # the children take their inputs in another layout
        fed = False
        run = experiment.run(edits | _replacing(experiment, [suspect, *twins], fed=fed))
    # With all before it mended, a twin that still differs on equal inputs has the fault too.
    now = {pair.b.key: pair for pair in experiment.aligned(run).walk()}
    differing = [
        twin for twin in twins if twin.b.key in now and _makes_difference(experiment, now[twin.b.key])
    ]
    guilty = [twin for twin in differing if not _has_other_weights(experiment, twin)]
    all_edits = edits | _replacing(experiment, [suspect, *guilty], fed=fed)
    if len(guilty) < len(twins):
        run = experiment.run(all_edits)
    fault.also_at = list(dict.fromkeys(t.a.key.path for t in guilty if t.a.key.path != fault.where))
    return Undoing(fault, all_edits, run, {pair.b.key for pair in (suspect, *guilty)})


def _makes_difference(experiment: Experiment, pair: CallPair) -> bool:
    makers = (inner for inner in experiment.suspects(pair, set()) if inner is not pair)
    return experiment.noise.differ(pair) and not experiment.other_inputs(pair) and next(makers, None) is None


def _has_other_weights(experiment: Experiment, pair: CallPair) -> bool:
    return any(d.attribute.module == pair.a.key.path and d.attribute.saved for d in experiment.differences)


def _replacing(experiment: Experiment, pairs: list[CallPair], *, fed: bool) -> Edits:
    """Only the first one's children are fed, which would hide what a twin does between its own."""
    misfed = [child for child in pairs[0].children if fed and experiment.other_inputs(child)]
    return Edits(
        feed={child.b.key: reference_values(child, "inputs") for child in misfed},
        swap={p.b.key: reference_values(p, "outputs", any_shape=True) for p in pairs if p.b.key != ROOT},
    )


def are_twins(x: CallPair, y: CallPair) -> bool:
    """The same two classes at another place: usually the same layer of another block."""
    if x is y or (x.a.layer_type, x.b.layer_type) != (y.a.layer_type, y.b.layer_type):
        return False
    paths = x.a.key.path, y.a.key.path
    if paths[0] != paths[1] and (within(*paths) or within(*reversed(paths))):
        return False
    return x.a.layer_type != x.b.layer_type or len({re.sub(r"\d+", "", path) for path in paths}) == 1
