"""Steps that lead to another state of the same model."""

from __future__ import annotations

from typing import Any

from ...errors import NotApplicable
from ...portable import nested
from ...portable.reachable import held_in
from ...portable.values import tensors_in
from .. import training
from ..inventory import placement
from ..stage import Runner, set_mode, set_modes

STEPS = ("in_mode", "after_mode_switch", "moved", "after_calls", "trained", "disturbed", "compiled")


def in_mode(runner: Runner, train_mode: bool) -> dict[str, Any]:
    return runner.after(lambda model: set_mode(runner.framework, model, train_mode))


def after_mode_switch(runner: Runner, modes: dict[str, bool]) -> dict[str, Any]:
    def switch(model: object) -> None:
        set_mode(runner.framework, model, not modes.get("", False))
        set_modes(runner.framework, model, modes)

    return runner.after(switch)


def moved(runner: Runner, how: str) -> dict[str, Any]:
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
        raise NotApplicable("the model has no weights that a wider dtype would hold")
    if any("complex" in framework.dtype(tensor) for tensor in tensors):
        raise NotApplicable("a cast to a real dtype would lose the model's complex values")
    return runner.after(lambda model: framework.through_float64(model, dtype))


def after_calls(runner: Runner, inputs: dict[str, Any], calls: int) -> dict[str, Any]:
    return runner.after(lambda model: [runner.call(inputs) for _ in range(calls)])


def trained(
    runner: Runner,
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


def disturbed(runner: Runner, paths: list[str]) -> dict[str, Any]:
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


def compiled(runner: Runner, active: bool, only: str | None) -> dict[str, Any] | None:
    """None if there is nothing in there to compile."""
    framework, modules = runner.framework, runner.enter()
    framework.compile(list(modules.values()), False)
    chosen = [module for path, module in modules.items() if nested.within(path, only or "")]
    if active and not framework.compile(chosen, True):
        return None
    return runner.stage.kept(runner.model, runner.state.snapshot)
