"""What the other process may ask of a runner. Each step takes plain data and answers with plain data."""

from __future__ import annotations

import copy
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, TypeVar

from ..errors import NotApplicable, NothingToCheck, UsageError, needs_gradients, refusal_skips, users_mistake
from ..portable import nested, parcels
from ..portable.attributes import structure_of
from ..portable.reachable import held_in, named_modules
from ..portable.stages.files import ModelFiles
from ..portable.stages.model import ModelStages
from ..portable.values import Tree, leaf_of, replaced, same_leaf, tensors_in
from . import attributes, pretrained, sources, training
from .decoder import WorkerDecoder
from .facts import describe, form_of, outline_of, placement
from .recorder import new_call
from .rng_watcher import WorkerRngWatcher
from .running import Arguments, by_name, run_once
from .snapshot import WorkerSnapshot
from .stage import ModelInState, SavedState, set_mode, set_modes

F = TypeVar("F", bound=Callable[..., Any])
STEPS: dict[str, Any] = {}


def _step(function: F) -> F:
    STEPS[function.__name__] = function
    return function


# Steps that leave the model as it is.


@_step
def run(runner: ModelInState, inputs: dict[str, Any], plan: dict[str, Any]) -> dict[str, Any]:
    result = _run(runner, inputs, {**plan, "with_gradients": False})
    if result["failure"] and needs_gradients(result["failure"]["error"]):
        return _run(runner, inputs, {**plan, "with_gradients": True})
    return result


def _run(runner: ModelInState, inputs: dict[str, Any], plan: dict[str, Any]) -> dict[str, Any]:
    framework = runner.framework
    values = [_value(runner, edit) for edit in plan["attributes"]]  # first, as it puts other states on
    modules = runner.enter()
    try:
        for edit, value in zip(plan["attributes"], values):
            if "source" in edit or "parcel" in edit:
                attributes.put_in(
                    framework, modules[edit["module"]], edit["name"], runner.taking(value, modules)
                )
            else:
                attributes.take_out(modules[edit["module"]], edit["name"])
    except Exception as error:  # a value that does not fit mends nothing
        root = new_call(framework, ("", 0), runner.model, None, {})
        result = {
            "root": root.as_data(),
            "failure": sources.failure_of(framework, error, modules),
            "written_inputs": {},
        }
    else:
        result = run_once(framework, runner.model, modules, runner.prepare(inputs, modules), plan)
    return {**result, "changed_state": runner.leave()}


def _value(runner: ModelInState, edit: dict[str, Any]) -> Any:
    if "source" in edit:
        number, names = edit["source"]
        source = ModelInState(runner.stage, runner.stage.held[number], names=names)
        return attributes.value_of(runner.framework, source.look()[edit["module"]], edit["name"])
    if "parcel" in edit:
        device = placement(runner.framework, runner.look())[1]
        return parcels.unpacked(runner.framework, edit["parcel"], device)
    return None


@_step
def model_state(runner: ModelInState) -> dict[str, Any]:
    return attributes.take_model_state(runner.framework, runner.look())


@_step
def code(runner: ModelInState, path: str, method: str) -> list[Any]:
    return sources.code_of(runner.framework, runner.look().get(path), method)


@_step
def structure(runner: ModelInState) -> dict[str, Any]:
    return structure_of(runner.framework, runner.look())


@_step
def outline(runner: ModelInState, inputs: dict[str, Any] | None) -> list[Any]:
    framework, modules = runner.framework, runner.look()
    given = {} if inputs is None else by_name(framework, runner.model, runner.given(inputs, modules))
    return [
        outline_of(framework, modules),
        {p: form_of(framework, t) for p, t in tensors_in(framework, given).items()},
    ]


@_step
def environment(runner: ModelInState) -> dict[str, str]:
    return describe(runner.framework, runner.look())


@_step
def edited_inputs(runner: ModelInState, inputs: dict[str, Any], values: Tree) -> dict[str, Any]:
    given = runner.given(inputs, runner.look())
    named = by_name(runner.framework, runner.model, given)
    new = replaced(runner.framework, named, values)
    positional = tuple(new[name] for name in list(named)[: len(given.args)])
    return runner.stage.shared(Arguments(positional, {name: new[name] for name in given.kwargs}))


# Steps that lead to another state of the same model.


@_step
def in_mode(runner: ModelInState, train_mode: bool) -> dict[str, Any]:
    return runner.after(lambda model: set_mode(runner.framework, model, train_mode))


@_step
def after_mode_switch(runner: ModelInState, modes: dict[str, bool]) -> dict[str, Any]:
    def switch(model: object) -> None:
        set_mode(runner.framework, model, not modes.get("", False))
        set_modes(runner.framework, model, modes)

    return runner.after(switch)


@_step
def moved(runner: ModelInState, how: str) -> dict[str, Any]:
    framework, modules = runner.framework, runner.look()
    tensors = [held.tensor for held in held_in(framework, modules).values()]
    dtype, device = placement(framework, modules)
    if how == "device":
        if len(set(map(framework.device, tensors))) > 1:
            raise NotApplicable(
                "the model is spread over several devices, and a move would put it all on one"
            )
        return runner.after(lambda model: framework.there_and_back(model, device))
    if dtype is None or dtype == "float64":
        raise NothingToCheck("the model has no weights that a wider dtype would hold")
    if any("complex" in framework.dtype(tensor) for tensor in tensors):
        raise NotApplicable("a cast to a real dtype would lose the model's complex values")
    return runner.after(lambda model: framework.through_float64(model, dtype))


@_step
def after_calls(runner: ModelInState, inputs: dict[str, Any], calls: int) -> dict[str, Any]:
    return runner.after(lambda model: [runner.call(inputs) for _ in range(calls)])


@_step
def trained(
    runner: ModelInState,
    inputs: dict[str, Any],
    steps: int,
    train_mode: bool,
    gradients: bool,
    modes: dict[str, bool],
) -> dict[str, Any]:
    framework = runner.framework

    def train(model: object) -> None:
        set_mode(framework, model, True)
        set_mode(framework, model, train_mode)
        training.train(
            framework, model, lambda: runner.call(inputs, gradients=gradients), steps, gradients=gradients
        )
        set_mode(framework, model, True)  # as real training ends: caches of eval mode may hang on it
        set_modes(framework, model, modes)

    return runner.after(train)


@_step
def disturbed(runner: ModelInState, paths: list[str]) -> dict[str, Any]:
    framework, modules = runner.framework, runner.look()
    held = {path: item.tensor for path, item in held_in(framework, modules).items()}
    for module_path, module in modules.items():
        for name, value in framework.attributes(module).items():
            found = tensors_in(framework, value).items()
            held.update({nested.join(nested.join(module_path, name), path): t for path, t in found})
    chosen = [
        tensor for path, tensor in held.items() if any(nested.within(path, attribute) for attribute in paths)
    ]
    return runner.after(lambda model: training.scramble_tensors(framework, chosen))


@_step
def compiled(runner: ModelInState, active: bool, only: str | None) -> dict[str, Any] | None:
    """None if there is nothing in there to compile."""
    framework, modules = runner.framework, runner.enter()
    framework.compile(list(modules.values()), False)
    chosen = [module for path, module in modules.items() if nested.within(path, only or "")]
    if active and not framework.compile(chosen, True):
        return None
    return runner.stage.kept(runner.model, runner.state.snapshot)


# Steps that make another instance, or go through a file.


# Unlike any seed that a user would pick, so that a new instance does not repeat the model's own draws.
_BUILD_SEED = 0x5711_5A3E


@_step
def fresh(runner: ModelInState) -> list[Any]:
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


def _same_weights(runner: ModelInState, other: Any) -> bool:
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


@_step
def save(runner: ModelInState, file_format: str | None, path: str) -> dict[str, Any] | None:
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


@_step
def load(runner: ModelInState, file_format: str, path: str, modes: dict[str, bool]) -> list[Any]:
    framework = runner.framework
    runner.enter()
    missing, unexpected = framework.load(runner.model, framework.read(runner.model, file_format, path))
    set_modes(framework, runner.model, modes)
    return [runner.stage.kept(runner.model, runner.state.snapshot), missing, unexpected]


@_step
def with_weights(runner: ModelInState, parcel: list[Any]) -> list[Any]:
    runner.enter()
    missing, unexpected = runner.framework.load(runner.model, parcels.unpacked(runner.framework, parcel))
    return [runner.stage.kept(runner.model, runner.state.snapshot), missing, unexpected]


@_step
def reopen(runner: ModelInState, file_format: str | None, path: str, modes: dict[str, bool]) -> list[Any]:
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


@_step
def deep_copies(runner: ModelInState) -> list[Any]:
    """One deep copy: beside this model as it is, and beside this model with other weights."""
    framework, stage = runner.framework, runner.stage
    runner.enter()
    with refusal_skips("deepcopy"):
        copied = copy.deepcopy(runner.model)
    snapshot = WorkerSnapshot(framework, copied)
    beside_original = stage.described(SavedState(copied, snapshot, runner.state.snapshot))
    training.scramble(framework, runner.model)
    return [
        beside_original,
        stage.described(SavedState(copied, snapshot, WorkerSnapshot(framework, runner.model))),
    ]


# Steps that go on over several requests, with an object that is held in between.


@_step
def open_sampler(runner: ModelInState, inputs: dict[str, Any], training: bool) -> int:
    return runner.stage.hold(WorkerRngWatcher(runner, inputs, training))


@_step
def open_decoder(runner: ModelInState, prompt: list[int], settings: str) -> int:
    return runner.stage.hold(WorkerDecoder(runner, prompt, json.loads(settings)))


@_step
def open_stages(runner: ModelInState, files: str, **options: bool) -> int:
    runner.look()
    return runner.stage.hold(ModelStages(runner.model, ModelFiles(*json.loads(files)), **options))


@_step
def with_settings(runner: ModelInState, number: int, stage: str, settings: str) -> dict[str, Any]:
    runner.look()
    return runner.stage.kept(runner.stage.held[number].model_with(stage, settings))


@_step
def go_on(runner: ModelInState, number: int, method: str, arguments: list[Any]) -> Any:
    return getattr(runner.stage.held[number], method)(*arguments)
