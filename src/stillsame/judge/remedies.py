"""Ways to undo one suspect: transplant its attributes, or stand in for its code."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from stillsame.backends.protocol import Edits
from stillsame.judge.bench import Bench, reference_values
from stillsame.judge.differences import blame_order, smallest_cure
from stillsame.judge.fault import Fault
from stillsame.trace.alignment import CallPair
from stillsame.trace.run import ROOT, CallKey, Run
from stillsame.trace.state import SlotPair
from stillsame.trace.values import same_tree, within

# Up to this many layers with other weights are a finding each; more are another checkpoint.
_MOST_SEPARATE_LAYERS = 3
# A gap that leaps this much within one layer was not inherited smoothly.
_LEAP = 1e3


@dataclass
class Remedy:
    fault: Fault
    edits: Edits
    """All edits in force, this remedy's included."""
    run: Run
    undone: set[CallKey] = field(default_factory=set)


def transplant(bench: Bench, suspect: CallPair, edits: Edits) -> Remedy | None:
    path = suspect.a.key.path
    left = [pair for pair in bench.differences if pair not in edits.slots]
    inside = [pair for pair in left if within(pair.slot.module, path)]
    inside.sort(key=lambda pair: (pair.slot.module != path, blame_order(pair.slot)))
    slots = smallest_cure(inside, lambda some: bench.agrees_with(suspect, edits | Edits(tuple(some))))
    if not slots:
        return None
    others = [pair for pair in left if pair not in slots]
    remedy = None
    for repeats in _repeats(bench, slots, others):
        all_edits = edits | Edits((*slots, *repeats))
        run = bench.run(all_edits)
        places = {pair.slot.module: pair.slot.path for pair in reversed([*slots, *repeats])}
        also_at = [place for module, place in reversed(places.items()) if module != slots[0].slot.module]
        fault = Fault("state", slots[0].slot.path, suspect, slots=[*slots, *repeats], also_at=also_at)
        remedy = Remedy(fault, all_edits, run)
        # A layer with other weights may make up for them in its code; then these must stay as they are.
        touched = [pair for pair in bench.aligned(run).walk() if pair.a.key.path in places]
        spoilt = any(bench.yardstick.differ(pair) and not bench.other_inputs(pair) for pair in touched)
        if not run.failure and not spoilt:
            break
    return remedy


def _repeats(bench: Bench, slots: list[SlotPair], others: list[SlotPair]) -> list[list[SlotPair]]:
    """What else may be the same cause, widest guess first."""
    tensors = [pair for pair in others if pair.slot.holds_tensors and pair.a and pair.b]
    called = {call.key.path for call in bench.reference.root.walk()}
    guesses = [
        [pair for pair in others if pair.slot.module in called and any(_alike(pair, s) for s in slots)]
    ]
    if slots[0].slot.holds_tensors and len({pair.slot.module for pair in tensors}) >= _MOST_SEPARATE_LAYERS:
        guesses.insert(0, [*tensors, *(pair for pair in guesses[0] if pair not in tensors)])
    return [guess for guess in guesses if guess] + [[]]


def _alike(x: SlotPair, y: SlotPair) -> bool:
    """One tied tensor, or one attribute with the same two values."""
    if not (x.a and x.b and y.a and y.b):
        return (
            x.slot.name == y.slot.name and (x.a is None) == (y.a is None) and (x.b is None) == (y.b is None)
        )
    if x.a.identity is not None and (x.a.identity, x.b.identity) == (y.a.identity, y.b.identity):
        return True
    same_name = x.a.name == y.a.name and x.a.role == y.a.role
    return same_name and all(same_tree(p.read(None), q.read(None)) for p, q in ((x.a, y.a), (x.b, y.b)))


def first_misfed_child(bench: Bench, suspect: CallPair) -> CallPair | None:
    return next((c for c in suspect.children if bench.other_inputs(c) and bench.yardstick.differ(c)), None)


def inputs_are_harmless(bench: Bench, child: CallPair, edits: Edits) -> bool:
    """Fed the reference's inputs, the child gives just what it gave before."""
    again = bench.retried(child, edits | Edits(feed={child.b.key: reference_values(child, "inputs")}))
    if again is None or bench.other_inputs(again):
        return False
    return not bench.yardstick.differ(CallPair(child.b, again.b, []))


def break_tie(bench: Bench, suspect: CallPair, edits: Edits) -> Remedy | None:
    """Given the reference's very bits where the two agreed to rounding, the suspect agrees too."""
    if not bench.reference.arithmetic.choices:
        return None
    agreeing = [child for child in suspect.children if not bench.yardstick.differ(child)]
    exact = edits | Edits(
        feed={suspect.b.key: reference_values(suspect, "inputs")},
        swap={child.b.key: reference_values(child, "outputs") for child in agreeing},
    )
    leaps = any(e.gap.distance > _LEAP * e.allowed for e in bench.yardstick.excesses(suspect, "outputs"))
    if not leaps or not bench.agrees_with(suspect, exact):
        return None
    return Remedy(Fault("tie", suspect.a.key.path, suspect), exact, bench.run(exact), {suspect.b.key})


def stand_in(bench: Bench, suspect: CallPair, tree: CallPair, edits: Edits) -> Remedy:
    """Give the suspect's children the reference's inputs, and its caller the reference's output."""
    fault = Fault("code", suspect.a.key.path, suspect, first_misfed_child(bench, suspect))
    twins = [pair for pair in tree.walk() if are_twins(pair, suspect) and bench.yardstick.differ(pair)]
    fed = True
    run = bench.run(edits | _replacing(bench, [suspect, *twins], fed=fed))
    if run.failure:  # the children take their inputs in another layout
        fed = False
        run = bench.run(edits | _replacing(bench, [suspect, *twins], fed=fed))
    # With all before it mended, a twin that still differs on equal inputs has the fault too.
    now = {pair.b.key: pair for pair in bench.aligned(run).walk()}
    differing = [twin for twin in twins if twin.b.key in now and _makes_difference(bench, now[twin.b.key])]
    guilty = [twin for twin in differing if not _has_other_weights(bench, twin)]
    all_edits = edits | _replacing(bench, [suspect, *guilty], fed=fed)
    if len(guilty) < len(twins):
        run = bench.run(all_edits)
    fault.also_at = list(dict.fromkeys(t.a.key.path for t in guilty if t.a.key.path != fault.where))
    return Remedy(fault, all_edits, run, {pair.b.key for pair in (suspect, *guilty)})


def _makes_difference(bench: Bench, pair: CallPair) -> bool:
    makers = (inner for inner in bench.suspects(pair, set()) if inner is not pair)
    return bench.yardstick.differ(pair) and not bench.other_inputs(pair) and next(makers, None) is None


def _has_other_weights(bench: Bench, pair: CallPair) -> bool:
    return any(d.slot.module == pair.a.key.path and d.slot.saved for d in bench.differences)


def _replacing(bench: Bench, pairs: list[CallPair], *, fed: bool) -> Edits:
    """Only the first one's children are fed, which would hide what a twin does between its own."""
    misfed = [child for child in pairs[0].children if fed and bench.other_inputs(child)]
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
