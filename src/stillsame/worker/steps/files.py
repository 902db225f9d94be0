"""Steps that make another instance, or go through a file."""

from __future__ import annotations

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import UsageError, refusal_skips, users_mistake
from ...portable import parcels
from ...portable.reachable import held_in, named_modules
from ...portable.values import leaf_of, same_leaf
from .. import pretrained, training
from ..inventory import placement
from ..snapshot import Snapshot
from ..stage import Runner, State, set_modes

STEPS = ("fresh", "save", "load", "with_weights", "reopen", "deep_copies")

# Unlike any seed that a user would pick, so that a new instance does not repeat the model's own draws.
_BUILD_SEED = 0x5711_5A3E


def fresh(runner: Runner) -> list[Any]:
    """A state, and whether it is of a new instance with other weights."""
    framework, stage = runner.framework, runner.stage
    device = placement(framework, replace(runner, seed=_BUILD_SEED).enter())[1]
    with users_mistake("fresh()", "It must build a model with no arguments."):
        built = stage.target["fresh"]()
    if not isinstance(built, framework.module_type):
        raise UsageError(f"fresh() returned a {type(built).__name__}. It must return a new model.")
    if placement(framework, named_modules(framework, built))[1] != device:
        framework.move(built, device)
    runner.leave()
    is_new = built is not runner.model and not _same_weights(runner, built)
    if is_new:
        return [stage.kept(built), True]
    replace(runner, seed=_BUILD_SEED).enter()
    from_config = pretrained.from_config(runner.model)
    if from_config is not None:
        return [stage.kept(from_config), True]
    training.scramble(framework, built)
    return [stage.kept(built), False]


def _same_weights(runner: Runner, other: Any) -> bool:
    framework = runner.framework
    ours, theirs = (
        {
            path: item.tensor
            for path, item in held_in(framework, named_modules(framework, m)).items()
            if item.saved
        }
        for m in (runner.model, other)
    )
    equal = (same_leaf(leaf_of(framework, t), leaf_of(framework, theirs[path])) for path, t in ours.items())
    return bool(ours) and ours.keys() == theirs.keys() and all(equal)


def save(runner: Runner, file_format: str | None, path: str) -> dict[str, Any] | None:
    """With no format, the target's own `save`. Gives the model as that leaves it, or None if untouched."""
    runner.enter()
    if file_format is None:
        runner.stage.target["save"](runner.model, Path(path))
    else:
        runner.framework.save(runner.model, file_format, path)
    afterwards = runner.stage.kept(runner.model, runner.state.snapshot)
    if runner.leave():
        return afterwards
    del runner.stage.held[afterwards["number"]]
    return None


def load(runner: Runner, file_format: str, path: str, modes: dict[str, bool]) -> list[Any]:
    framework = runner.framework
    runner.enter()
    missing, unexpected = framework.load(runner.model, framework.read(runner.model, file_format, path))
    set_modes(framework, runner.model, modes)
    return [runner.stage.kept(runner.model, runner.state.snapshot), missing, unexpected]


def with_weights(runner: Runner, parcel: list[Any]) -> list[Any]:
    runner.enter()
    missing, unexpected = runner.framework.load(runner.model, parcels.unpacked(runner.framework, parcel))
    return [runner.stage.kept(runner.model, runner.state.snapshot), missing, unexpected]


def reopen(runner: Runner, file_format: str | None, path: str, modes: dict[str, bool]) -> list[Any]:
    """With no format, the target's own `load`. Gives a state, and whether it is of another instance."""
    framework = runner.framework
    replace(runner, seed=_BUILD_SEED).enter()
    if file_format is None:
        opened = runner.stage.target["load"](Path(path))
    else:
        opened = framework.reopen(runner.model, file_format, path)
    if not callable(opened):
        raise UsageError(f"load(path) returned a {type(opened).__name__}. It must return the model.")
    set_modes(framework, opened, modes)
    return [runner.stage.kept(opened), opened is not runner.model]


def deep_copies(runner: Runner) -> list[Any]:
    """One deep copy: beside this model as it is, and beside this model with other weights."""
    framework, stage = runner.framework, runner.stage
    runner.enter()
    with refusal_skips("deepcopy"):
        copied = copy.deepcopy(runner.model)
    snapshot = Snapshot(framework, copied)
    beside_original = stage.described(State(copied, snapshot, runner.state.snapshot))
    training.scramble(framework, runner.model)
    return [beside_original, stage.described(State(copied, snapshot, Snapshot(framework, runner.model)))]
