"""Finds where a difference is made, and proves it by undoing it: by name first, then by value."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from stillsame.comparison.by_name import search, undo, wrappers
from stillsame.comparison.by_name.experiment import Experiment, reference_values
from stillsame.comparison.by_value.search import ValueSearch, is_proven_by_name
from stillsame.comparison.by_value.slips import activation
from stillsame.comparison.clues.gather import add_clues
from stillsame.comparison.clues.origins import add_origins
from stillsame.comparison.fault import Fault
from stillsame.comparison.side import Side
from stillsame.core.progress import announce
from stillsame.core.run import CallPair, align_by_name
from stillsame.core.runner import NATIVE, Edits
from stillsame.core.values import Tree, paired_paths, within

_VAGUE = ("code", "remainder")


def single_cause(experiment: Experiment, *, name_code: bool) -> list[Fault]:
    """The first suspect alone, if undoing it leaves no gap at all. Empty if the long way is needed.

    Only attributes and known activations count: to swap in a layer's result would hide its randomness.
    """
    tree = experiment.aligned(experiment.start)
    suspect = next(experiment.suspects(tree, set()), None)
    if suspect is None:
        return []
    announce(f"testing {suspect.a.key.path or 'the top level'}")
    fault = None
    if experiment.differences_in(suspect.a.key.path):
        undoing = undo.transplant(experiment, suspect, Edits())
        fault = undoing.fault if undoing and experiment.proves(undoing.edits, undoing.run) else None
    elif name_code and experiment.a.runner.info.editable:
        fault = _other_activation(experiment, suspect, tree)
    if fault is None:
        return []
    fault.confirmed, fault.input_equal = True, experiment.inputs_equal(suspect)
    fault.evidence.update({"layer_gap": experiment.noise.largest(suspect)} if fault.where else {})
    add_origins(experiment, [fault])
    return [fault]


def _other_activation(experiment: Experiment, suspect: CallPair, tree: CallPair) -> Fault | None:
    """Named from the recorded tensors, and proved by giving `a` the results of `b` at each such layer."""
    functions = activation.names_at(suspect)
    if functions is None or suspect is tree:
        return None
    alike = (pair for pair in tree.walk() if pair is suspect or undo.are_twins(pair, suspect))
    places = [pair for pair in alike if pair is suspect or activation.names_at(pair) == functions]
    swap = {pair.a.key: reference_values(CallPair(pair.b, pair.a, []), "outputs") for pair in places}
    changed = align_by_name(
        experiment.a.run(replace(experiment.plan, edits=Edits(swap=swap))), experiment.start
    )
    # A swap would hide whatever else differs before it.
    if not experiment.noise.closes(tree, changed) or any(
        experiment.noise.differ(pair, "inputs") for pair in changed.walk() if pair.a.key in swap
    ):
        return None
    where, *also_at = dict.fromkeys(pair.a.key.path for pair in places)
    return Fault(
        "port", where, suspect, also_at=also_at, side="a", explanation=activation.in_words(*functions)
    )


def every_cause(experiment: Experiment, *, by_value: bool) -> tuple[list[Fault], list[str]]:
    """The faults in execution order, and notes."""
    if by_value:
        experiment.prefixes = wrappers.prefixes_of(experiment.reference, experiment.start)
    faults, notes = search.faults(experiment), list[str]()
    if by_value and any(fault.nature in _VAGUE for fault in faults):
        announce("aligning layers by their values")
        values = _value_search(experiment, faults)
        faults, notes = _by_values(experiment, faults, values)
        add_clues(experiment, faults, values.logs, by_layers=values.by_layers)
        faults = _one_for_each_edit(faults)
    add_origins(experiment, faults)
    return faults, notes


def _one_for_each_edit(faults: list[Fault]) -> list[Fault]:
    """A line that was changed in a class shows in all its layers, whatever they are called."""
    firsts: dict[object, Fault] = {}
    for number, fault in enumerate(faults):
        edit: object = number
        # Without a namesake the lines are those that ran, which differ for any reason in a port.
        if (call := fault.call) and call.a is not call.b and fault.clues and (lines := fault.clues.lines):
            edit = call.a.layer_type, call.b.layer_type, *map(tuple, lines)
        if (first := firsts.setdefault(edit, fault)) is not fault:
            first.also_at += [fault.where or "", *fault.also_at]
    return list(firsts.values())


def dtype_change(a: Side, b: Side, fault: Fault) -> Fault:
    """At the first innermost layer that turns equal dtypes into the two of the outputs."""
    dtypes = fault.evidence["a"], fault.evidence["b"]

    def shows_it(x: Tree | None, y: Tree | None) -> bool:
        leaves = (((x or {})[p], (y or {})[q]) for p, q in paired_paths(x or {}, y or {}))
        return any(tuple(getattr(leaf, "dtype", None) for leaf in both) == dtypes for both in leaves)

    def maker(pair: CallPair) -> CallPair:
        makers = (c for c in pair.children if shows_it(c.a.outputs, c.b.outputs))
        child = next((c for c in makers if not shows_it(c.a.inputs, c.b.inputs)), None)
        return pair if child is None else maker(child)

    call = maker(align_by_name(a.baseline(NATIVE, layers=True), b.baseline(NATIVE, layers=True)))
    return replace(fault, where=call.a.key.path, call=call)


def _value_search(experiment: Experiment, by_name: list[Fault]) -> ValueSearch:
    named = "b" if experiment.a.runner.info.exported and not experiment.b.runner.info.exported else "a"
    if not experiment.reference.root.children and experiment.start.root.children:
        named = "b"
    fixed = Edits(tuple(pair for fault in by_name if fault.nature == "state" for pair in fault.attributes))
    return ValueSearch(
        {"a": experiment.a, "b": experiment.b}, named, experiment.plan, experiment.noise, fixed
    )


def _by_values(
    experiment: Experiment, by_name: list[Fault], values: ValueSearch
) -> tuple[list[Fault], list[str]]:
    """Attributes that differ are best told by name. For code, values may give a cause or a closer place."""
    states = [fault for fault in by_name if fault.nature == "state"]
    vague = [fault for fault in by_name if fault.nature in _VAGUE]
    with np.errstate(all="ignore"):  # a wrong guess may well overflow
        found = values.faults()
    unmatched = any(map(_has_unmatched_layers, vague))
    if not found or not _tells_more(found, vague, unmatched=unmatched):
        return by_name, []
    # A wrapper's layers are all matched but for those that it adds, and values would blame one of these.
    if any(experiment.prefixes) and vague[0].confirmed and not all(map(is_proven_by_name, found)):
        return by_name, []
    if not unmatched and len(found) == len(vague):
        found = list(map(_at_named_place, found, vague))
    pairs = experiment.aligned(experiment.start).walk()
    agreeing = {pair.a.key.path for pair in pairs if not experiment.noise.differ(pair)}
    if vague[0].where and found[0].where in agreeing:  # the change has the same effect, but is made later
        return by_name, []
    found = [_after_its_layer(fault) if fault.where in agreeing else fault for fault in found]
    closed = all(fault.confirmed for fault in found)
    faults = [*(replace(fault, confirmed=closed) for fault in states), *found]
    named = experiment.reference if values.named == "a" else experiment.start
    order = [call.key.path for call in named.root.walk()]

    def moment(fault: Fault) -> int:
        path = fault.call.a.key.path if fault.call else None
        return order.index(path) if path in order else len(order)

    note = values.unmatched_note() if unmatched else None
    return sorted(faults, key=moment) if states else faults, [note] if note else []


def _after_its_layer(fault: Fault) -> Fault:
    if fault.explanation is None:
        return fault
    kind, message, fix = fault.explanation
    message += ", once the code after this layer has run; the layer's own result is equal"
    return replace(fault, explanation=(kind, message, fix))


def _at_named_place(found: Fault, named: Fault) -> Fault:
    """By values, a step that only the other side takes is laid to the layer before it. Names know better."""
    if not named.confirmed or named.call is None:
        return found
    kind, message, fix = found.explanation or ("", "", "")
    if named.reached is not None:
        message += f", on the way to {named.reached.a.key.path}"
    explanation = (kind, message, fix) if found.explanation else None
    return replace(
        found,
        where=named.where,
        call=named.call,
        input_equal=named.input_equal,
        reached=named.reached,
        also_at=named.also_at,
        explanation=explanation,
        sample=None,
    )


def _has_unmatched_layers(fault: Fault) -> bool:
    if fault.call is None:
        return True
    paired = sum(1 for _ in fault.call.walk())
    return (
        any(sum(1 for _ in call.walk()) > paired for call in (fault.call.a, fault.call.b)) or not fault.where
    )


def _tells_more(found: list[Fault], vague: list[Fault], *, unmatched: bool) -> bool:
    first, known = found[0], vague[0]
    named = any(fault.explanation and fault.explanation[0] != "computation" for fault in found)
    if named and first.confirmed and (unmatched or _covers(found, vague)):
        return True
    deeper = first.where != known.where and within(first.where or "", known.where or "")
    return unmatched and (deeper or "between" in first.evidence or (not known.confirmed and first.confirmed))


def _covers(found: list[Fault], vague: list[Fault]) -> bool:
    """Values may show two causes in one layer. More changes elsewhere are a detour to the same result."""
    if len(found) <= len(vague) or not all(fault.confirmed for fault in vague):
        return len(found) >= len(vague)
    places = [place or "" for fault in vague for place in (fault.where, *fault.also_at)]
    return all(any(within(fault.where or "", place) for place in places) for fault in found)
