"""The setting that a differing value was computed from, which is what a user can change."""

from __future__ import annotations

import re

from stillsame.comparison.by_name.experiment import Experiment
from stillsame.comparison.clues.lines import statements
from stillsame.comparison.fault import Fault
from stillsame.core.state import AttributePair
from stillsame.core.values import same_tree, within

_MOST_ORIGINS = 3


def add_origins(experiment: Experiment, faults: list[Fault]) -> None:
    """Such a setting is read when the layer is built, so to change it on a built model proves nothing."""
    blamed = {pair.attribute.path for fault in faults for pair in fault.attributes}
    for fault in faults:
        derived = fault.attributes[0] if fault.attributes else None
        if derived and (derived.attribute.saved or derived.attribute.role in ("mode", "generator", "hook")):
            continue
        if fault.call is None or (derived and "." in derived.attribute.name):  # a field of a config is one
            continue
        if derived is None and fault.call.a.layer_type == fault.call.b.layer_type:
            continue  # a setting can choose a class, but within one class it would show as an attribute
        layer = derived.attribute.module if derived else fault.call.a.key.path
        around = [
            pair
            for pair in experiment.other_settings
            if within(layer, pair.attribute.module) and pair.attribute.path not in blamed
        ]
        # Every layer may hold the one config, and the outermost is where the user knows it from.
        named = {pair.attribute.name: pair for pair in sorted(around, key=_depth, reverse=True)}
        origins = _origins(experiment, layer, derived, list(named.values())) if named else []
        fault.origins = origins if len(origins) <= _MOST_ORIGINS else []


def _depth(pair: AttributePair) -> int:
    return len(pair.attribute.module)


def _origins(
    experiment: Experiment, layer: str, derived: AttributePair | None, settings: list[AttributePair]
) -> list[AttributePair]:
    """Those with the same two values, or else those that are read where the value or the layer is made."""
    if copies := [pair for pair in settings if derived and _same_values(pair, derived)]:
        return copies
    parent, _, name = layer.rpartition(".")
    own, outer = (_words_in_constructor(experiment, path) for path in (layer, parent))
    making = [words for words in own if derived and derived.attribute.name in words]
    for lines in (making, [words for words in outer if name in words], own if derived else []):
        read = set[str]().union(*lines)
        if found := [pair for pair in settings if pair.attribute.name.rpartition(".")[2] in read]:
            return found
    return []


def _words_in_constructor(experiment: Experiment, path: str) -> list[set[str]]:
    """For each statement, on either side. A keyword, as in `dtype=torch.float`, reads no setting."""
    code = (line for state in experiment.states for line in statements(state.code(path, "constructor")))
    return [set(re.findall(r"\w+\b(?!=)", line.text)) for line in code]


def _same_values(x: AttributePair, y: AttributePair) -> bool:
    """Any two flags have the same values half of the time."""
    sides = [(p.read(None), q.read(None)) for p, q in ((x.a, y.a), (x.b, y.b)) if p and q]
    is_flag = any(str(leaf) in ("True", "False") for tree, _ in sides for leaf in tree.values())
    return len(sides) == 2 and not is_flag and all(same_tree(*trees) for trees in sides)
