"""Says whether weights, settings or code changed where two traces part, and keeps the plot of it."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from stillsame.comparison.by_value.slips.activation import name_of as activation_named
from stillsame.comparison.causes.labels import Cause
from stillsame.comparison.clues.relate import relation_between, relation_in_samples
from stillsame.comparison.clues.relation import Relation
from stillsame.comparison.clues.words import Clues
from stillsame.core.gap import worst_element
from stillsame.core.values import Array, output_name, within
from stillsame.report import Finding
from stillsame.report.exhibit import Exhibit, LayerGap, Sample
from stillsame.traces.diff.attributes import WEIGHTS, Change, changes_at, origins_of
from stillsame.traces.diff.gaps import apart
from stillsame.traces.diff.locate import Divergence
from stillsame.traces.diff.pair import Pair
from stillsame.traces.model import StoredCall
from stillsame.wording import count, listing

UNPROVEN = "a trace cannot be run again with the cause undone; compare can, given both models"

_MOST_FINDINGS = 6
_FIXES = {
    "parameter": "Load the same weights; look for a key that was left out, renamed or overwritten.",
    "buffer": "Give both the same buffer: a checkpoint of parameters alone leaves it out.",
    "mode": "Call eval() before recording, on both sides.",
    "hook": "Remove the hook, or register it on both sides.",
}


def findings_for(pair: Pair, divergences: list[Divergence]) -> list[Finding]:
    """One cause at several places is one finding."""
    findings: dict[tuple[str, str | None, str], Finding] = {}
    for divergence in divergences:
        finding = finding_at(pair, divergence)
        key = finding.kind, finding.evidence.get("attribute"), divergence.ours.layer_type
        if (known := findings.get(key)) is None:
            findings[key] = finding
        elif finding.where not in (known.where, *known.evidence.get("also_at", ())):
            known.evidence.setdefault("also_at", []).append(finding.where)
    return list(findings.values())[:_MOST_FINDINGS]


def is_explained(pair: Pair, divergence: Divergence, *, by_weights: bool = True) -> bool:
    """Something besides the size of the gap says that it is no rounding.

    Not `by_weights` for a gap of the size of rounding: there, other weights mean that something was folded.
    """
    changes = [change for change in _changes(pair, divergence) if not change.doubtful]
    if not by_weights and any(change.role in WEIGHTS for change in changes):
        return False
    return bool(changes or _activations(divergence))


def finding_at(pair: Pair, divergence: Divergence) -> Finding:
    layer, changes = divergence.ours, _changes(pair, divergence)
    where = layer.key.path
    if functions := _activations(divergence):
        cause = _other_activation(pair, functions, changes)
    elif changes and not (changes[0].doubtful and _is_gross(divergence)):
        cause, where = _other_attribute(pair, changes), changes[0].where
    else:
        cause = _other_code(pair, divergence)
    evidence = {"layer_type": layer.layer_type, "layer_gap": divergence.link.size, "proof": UNPROVEN}
    if changes:
        evidence["differing_here"] = [change.where for change in changes]
    # A hook that only one side has is in no list of changed values, yet `accept` must cover it.
    if hooks := [change.where for change in changes[1:] if change.role == "hook"]:
        evidence.update(attributes=[where, *hooks], other_kinds=dict.fromkeys(hooks, "hook"))
    equal = divergence.input_equal and len(layer.inputs) == len(divergence.theirs.inputs)
    return Finding(
        check="outputs",
        kind=cause.kind,
        where=where,
        source=(divergence.handed_to and divergence.handed_to.call_site) or layer.source,
        message=cause.message,
        evidence={**evidence, **({"input": "equal"} if equal else {}), **cause.evidence},
        fix=cause.fix,
    )


def _changes(pair: Pair, divergence: Divergence) -> list[Change]:
    a, b = divergence.ours, divergence.theirs
    if not divergence.same_job:
        return []
    return changes_at(pair, a.key.path, b.key.path, same_type=a.layer_type == b.layer_type)


def _is_gross(divergence: Divergence) -> bool:
    return math.isinf(divergence.link.size)


def _activations(divergence: Divergence) -> tuple[str, str] | None:
    """Both traces sample the same elements, so each side's function can be read off its samples."""
    results = [(reading.float64 or reading.native).samples for reading in divergence.link.gap.readings]
    if _is_gross(divergence) or np.allclose(results[0], results[1], rtol=1e-5, atol=0):
        return None
    for before in (reading for value in divergence.earlier if value.inexact for reading in value.readings):
        x = (before.float64 or before.native).samples
        if any((x == y).all() for y in results):
            continue
        ours, theirs = (activation_named(x, y) for y in results)
        if ours and theirs and ours != theirs:
            return ours, theirs
    return None


def _other_activation(pair: Pair, functions: tuple[str, str], changes: list[Change]) -> Cause:
    message = f"{pair.a.name} computes {functions[0]}, {pair.b.name} {functions[1]}"
    setting = next((change for change in changes if change.role in ("setting", "method")), None)
    if setting is not None:
        message += f"; {setting.name} {setting.phrase}"
    fix = f"Use {functions[0]} again. If the change is meant, keep {pair.b.name} as the reference."
    evidence = {"changed": "code"}
    if setting is not None:
        evidence = {"changed": "settings", "attribute": setting.name, **setting.evidence}
    return Cause("activation-variant", message, fix, evidence)


def _other_attribute(pair: Pair, changes: list[Change]) -> Cause:
    change, *more = changes
    runner = "this layer" if change.role == "mode" else f"{change.role} {change.name}"
    message = f"{runner} {change.phrase}"
    if names := [other.name for other in more if change.doubtful or not other.doubtful]:
        message += f"; {listing(names)} differ{'s' * (len(names) == 1)} too"
    fix = _FIXES.get(change.role, f"Set {change.name} as it is in {pair.a.name}.")
    evidence = {
        **change.evidence,
        "role": change.role,
        "attribute": change.name,
        "changed": "weights" if change.role in (*WEIGHTS, "tensor") else "settings",
    }
    if origins := origins_of(pair, change):
        message += f"; it may come from {listing(f'{one.where}, which {one.phrase}' for one in origins)}"
        evidence["built_from"] = [one.where for one in origins]
        fix = f"Set {listing(evidence['built_from'])} as in {pair.a.name}, and build the model again."
    return Cause(change.kind or change.role, message, fix, evidence)


def _other_code(pair: Pair, divergence: Divergence) -> Cause:
    a, b = pair.a.name, pair.b.name
    x, y = divergence.link.ours.value, divergence.link.theirs.value
    places = " and ".join(dict.fromkeys(filter(None, (divergence.ours.source, divergence.theirs.source))))
    fix = f"Look at what changed in its code{f' ({places})' if places else ''}, or in what that calls."
    cause = Cause("computation", "", fix, {"changed": "code"})
    what = output_name(divergence.link.ours.path)
    if child := divergence.handed_to:
        what = f"what it hands to {child.key.path}"
    if x.sketch.non_finite != y.sketch.non_finite:
        counts = count(x.sketch.non_finite, "NaN or infinite value")
        message = f"{what} has {counts} in {a} and {y.sketch.non_finite:,} in {b}"
        fix = "Look here for a division by zero, a log of zero or a fully masked row."
        return replace(cause, kind="non-finite", message=message, fix=fix)
    if _is_gross(divergence):
        message = f"{what} has shape {list(x.shape)} in {a} and {list(y.shape)} in {b}"
        return replace(cause, kind="shape", message=message)
    types = divergence.ours.layer_type, divergence.theirs.layer_type
    if child:
        message = f"its own code hands {child.key.path} different values in {b} than in {a}"
    elif not divergence.same_job:
        message = f"its result is the first to differ from that of {divergence.theirs.key.path} in {b}"
    elif types[0] != types[1] and divergence.ours.parent:
        message = f"{types[0]} in {a} and {types[1]} in {b} compute different things"
    else:
        message = "its own code computes something else"
    if divergence.same_job and all(side.trace.attributes for side in pair.sides):
        message += "; no weight or setting of it was seen to differ"
    worst: dict[str, Any] = {}
    if x.data is not None and y.data is not None and x.shape == y.shape and x.size:
        index, ours, theirs, _ = worst_element(Array(x.data, x.dtype), Array(y.data, y.dtype))
        message += f"; the largest gap is at {index}: {ours!s} against {theirs!s}"
        worst = {"index": index, "a": ours.item(), "b": theirs.item()}
    words, advice, facts = Clues("that input" if child else "the result", _relation(divergence)).told((a, b))
    if advice:
        message, fix = f"{message}; {words}", advice + f" Its code is at {places}." * bool(places)
    return replace(cause, message=message, fix=fix, evidence={**cause.evidence, **worst, **facts})


def _relation(divergence: Divergence) -> Relation | None:
    """A full trace has all the values, and any other a few from the same places."""
    x, y = divergence.link.ours.value, divergence.link.theirs.value
    if x.data is not None and y.data is not None and (found := relation_between(x.data, y.data)):
        return found
    ours, theirs = ((reading.float64 or reading.native).samples for reading in divergence.link.gap.readings)
    return relation_in_samples(ours, theirs)


def exhibit_of(pair: Pair, where: str | None) -> Exhibit:
    theirs = {layer.key: layer for layer in pair.b.batch.layers}
    in_float64 = all(side.has_float64 for side in pair.sides)
    children: dict[StoredCall | None, list[StoredCall]] = defaultdict(list)
    for layer in pair.a.batch.layers:
        children[layer.parent].append(layer)

    def measured(layer: StoredCall) -> LayerGap:
        gap = rounding = None
        other = theirs.get(layer.key)
        for x, y in list(zip(layer.outputs.values(), other.outputs.values() if other else (), strict=False))[
            :1
        ]:
            found = apart(x, y, "by-shape")
            gap = found.relative(found.float64 if in_float64 and found.float64 is not None else found.native)
            rounding = None if found.rounding[0] is None else found.relative(found.rounding[0])
        return LayerGap(
            layer.key.path, layer.layer_type, gap, rounding, tuple(map(measured, children[layer]))
        )

    around = [layer for layer in pair.a.batch.layers if where is not None and within(where, layer.key.path)]
    at_fault = max(around, key=lambda layer: len(layer.key.path), default=None)
    sample = _sample(at_fault, theirs[at_fault.key]) if at_fault and at_fault.key in theirs else None
    return Exhibit(measured(pair.a.batch.layers[0]), sample, in_float64)


def _sample(ours: StoredCall, theirs: StoredCall) -> Sample | None:
    """Only full traces hold the values."""
    inputs = {path: value.data for path, value in ours.inputs.items() if value.data is not None}
    for x, y in zip(ours.outputs.values(), theirs.outputs.values(), strict=False):
        if x.data is not None and y.data is not None and x.checksum != y.checksum:
            return Sample(inputs, x.data, y.data, in_float64=False)
    return None
