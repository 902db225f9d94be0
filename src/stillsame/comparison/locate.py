"""Chooses between the places found by name and those found by value."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from stillsame.comparison.by_name.experiment import Experiment
from stillsame.comparison.by_value.search import ValueSearch
from stillsame.comparison.fault import Fault
from stillsame.core.progress import announce
from stillsame.core.runner import Edits
from stillsame.core.values import within


def by_values(experiment: Experiment, by_name: list[Fault]) -> tuple[list[Fault], list[str]]:
    """Attributes that differ are best told by name. For code, values may give a cause or a closer place."""
    states = [fault for fault in by_name if fault.nature == "state"]
    vague = [fault for fault in by_name if fault.nature in ("code", "remainder")]
    if not vague:
        return by_name, []
    announce("aligning layers by their values")
    named = "b" if experiment.a.runner.info.exported and not experiment.b.runner.info.exported else "a"
    if not experiment.reference.root.children and experiment.start.root.children:
        named = "b"
    mended = Edits(tuple(pair for fault in states for pair in fault.attributes))
    search = ValueSearch(
        {"a": experiment.a, "b": experiment.b}, named, experiment.plan, experiment.noise, mended
    )
    with np.errstate(all="ignore"):  # a wrong guess may well overflow
        found = search.faults()
    unmatched = any(map(_has_unmatched_layers, vague))
    if not found or not _tells_more(found, vague, unmatched=unmatched):
        return by_name, []
    if not unmatched and len(found) == len(vague):
        found = list(map(_at_named_place, found, vague))
    closed = all(fault.confirmed for fault in found)
    faults = [*(replace(fault, confirmed=closed) for fault in states), *found]
    order = [
        call.key.path for call in (experiment.reference if named == "a" else experiment.start).root.walk()
    ]

    def moment(fault: Fault) -> int:
        path = fault.call.a.key.path if fault.call else None
        return order.index(path) if path in order else len(order)

    note = search.unmatched_note() if unmatched else None
    return sorted(faults, key=moment) if states else faults, [note] if note else []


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
    return unmatched and (deeper or (not known.confirmed and first.confirmed))


def _covers(found: list[Fault], vague: list[Fault]) -> bool:
    """Values may show two causes in one layer. More changes elsewhere are a detour to the same result."""
    if len(found) <= len(vague) or not all(fault.confirmed for fault in vague):
        return len(found) >= len(vague)
    places = [place or "" for fault in vague for place in (fault.where, *fault.also_at)]
    return all(any(within(fault.where or "", place) for place in places) for fault in found)
