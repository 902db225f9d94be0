"""Steps that make another instance, or go through a file."""

from __future__ import annotations

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import UsageError
from ...refusals import refusal_skips, users_mistake
from .. import parcels, pretrained, training
from ..inventory import placement
from ..reachable import held_in, named_modules
from ..snapshot import Snapshot
from ..stage import State, Subject, set_modes
from ..values import leaf_of, same_leaf

STEPS = ("fresh", "save", "load", "with_weights", "reopen", "deep_copies")

# Unlike any seed that a user would pick, so that a new instance does not repeat the model's own draws.
_BUILD_SEED = 0x5711_5A3E


def fresh(subject: Subject) -> list[Any]:
    """A state, and whether it is of a new instance with other weights."""
    framework, stage = subject.framework, subject.stage
    device = placement(framework, replace(subject, seed=_BUILD_SEED).enter())[1]
    with users_mistake("fresh()", "It must build a model with no arguments."):
        built = stage.target["fresh"]()
    if not isinstance(built, framework.module_type):
        raise UsageError(f"fresh() returned a {type(built).__name__}. It must return a new model.")
    if placement(framework, named_modules(framework, built))[1] != device:
        framework.move(built, device)
    subject.leave()
    is_new = built is not subject.model and not _same_weights(subject, built)
    if is_new:
        return [stage.kept(built), True]
    replace(subject, seed=_BUILD_SEED).enter()
    from_config = pretrained.from_config(subject.model)
    if from_config is not None:
        return [stage.kept(from_config), True]
    training.scramble(framework, built)
    return [stage.kept(built), False]


def _same_weights(subject: Subject, other: Any) -> bool:
    framework = subject.framework
    ours, theirs = (
        {
            path: item.tensor
            for path, item in held_in(framework, named_modules(framework, m)).items()
            if item.saved
        }
        for m in (subject.model, other)
    )
    equal = (same_leaf(leaf_of(framework, t), leaf_of(framework, theirs[path])) for path, t in ours.items())
    return bool(ours) and ours.keys() == theirs.keys() and all(equal)


def save(subject: Subject, file_format: str | None, path: str) -> dict[str, Any] | None:
    """With no format, the target's own `save`. Gives the model as that leaves it, or None if untouched."""
    subject.enter()
    if file_format is None:
        subject.stage.target["save"](subject.model, Path(path))
    else:
        subject.framework.save(subject.model, file_format, path)
    afterwards = subject.stage.kept(subject.model, subject.state.snapshot)
    if subject.leave():
        return afterwards
    del subject.stage.held[afterwards["number"]]
    return None


def load(subject: Subject, file_format: str, path: str, modes: dict[str, bool]) -> list[Any]:
    framework = subject.framework
    subject.enter()
    missing, unexpected = framework.load(subject.model, framework.read(subject.model, file_format, path))
    set_modes(framework, subject.model, modes)
    return [subject.stage.kept(subject.model, subject.state.snapshot), missing, unexpected]


def with_weights(subject: Subject, parcel: list[Any]) -> list[Any]:
    subject.enter()
    missing, unexpected = subject.framework.load(subject.model, parcels.unpacked(subject.framework, parcel))
    return [subject.stage.kept(subject.model, subject.state.snapshot), missing, unexpected]


def reopen(subject: Subject, file_format: str | None, path: str, modes: dict[str, bool]) -> list[Any]:
    """With no format, the target's own `load`. Gives a state, and whether it is of another instance."""
    framework = subject.framework
    replace(subject, seed=_BUILD_SEED).enter()
    if file_format is None:
        opened = subject.stage.target["load"](Path(path))
    else:
        opened = framework.reopen(subject.model, file_format, path)
    if not callable(opened):
        raise UsageError(f"load(path) returned a {type(opened).__name__}. It must return the model.")
    set_modes(framework, opened, modes)
    return [subject.stage.kept(opened), opened is not subject.model]


def deep_copies(subject: Subject) -> list[Any]:
    """One deep copy: beside this model as it is, and beside this model with other weights."""
    framework, stage = subject.framework, subject.stage
    subject.enter()
    with refusal_skips("deepcopy"):
        copied = copy.deepcopy(subject.model)
    snapshot = Snapshot(framework, copied)
    beside_original = stage.described(State(copied, snapshot, subject.state.snapshot))
    training.scramble(framework, subject.model)
    return [beside_original, stage.described(State(copied, snapshot, Snapshot(framework, subject.model)))]
