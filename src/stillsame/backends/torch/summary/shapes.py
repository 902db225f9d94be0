"""Finds each layer's output shapes: by inference if the model allows it, else by a real run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.branch import Branch
from stillsame.backends.torch.run import calling, sources
from stillsame.backends.torch.run.recorder import hooks
from stillsame.backends.torch.state import device_maps
from stillsame.backends.torch.state.generators import seeded
from stillsame.backends.torch.state.snapshot import restored
from stillsame.backends.torch.summary.hollow import ShapesOnly, hollow_copy
from stillsame.backends.torch.summary.specs import dtype_for, placed_spec, placement_of, spec_of
from stillsame.core.capabilities.summary import ObservedShapes
from stillsame.core.run import Failure
from stillsame.core.runner import Inputs
from stillsame.core.values import join
from stillsame.errors import Unsupported, UsageError, needs_gradients, one_line


def find_shapes(runner: Branch, inputs: Inputs) -> ObservedShapes:
    inferred = _attempt(_infer, runner, inputs)
    obstacle = inferred.failure
    if obstacle is None:
        return inferred
    _refuse(calling.wrong_arguments(runner.model, inputs, obstacle.error))
    has_values = _has_values(runner, inputs)
    seen = _attempt(_run_for_real, runner, inputs) if has_values else inferred
    if seen.failure is None:
        note = f"The model had to run for real, since its shapes cannot be inferred: {_told(obstacle)}."
        return replace(seen, notes=[note])

    def runs(tried: Inputs) -> bool:
        failure = _attempt(_infer, runner, tried).failure
        if failure is not None and has_values and (_lacks_values(failure) or _lacks_values(obstacle)):
            failure = _attempt(_run_for_real, runner, tried).failure
        return failure is None

    if has_values or not _lacks_values(obstacle):
        _refuse(calling.wrong_rank(runner.model, inputs, seen.failure.error, runs))
    why = "That was in a real run" if has_values else "On the meta device it cannot run for real"
    note = f"The model stopped, so later layers have no shapes: {_told(seen.failure)}. {why}."
    return replace(seen, notes=[note])


def _refuse(mistake: str | None) -> None:
    if mistake:
        raise UsageError(f"the model cannot be called: {mistake}")


def _lacks_values(failure: Failure) -> bool:
    return failure.error.startswith("NeedsValues")


def _told(failure: Failure) -> str:
    place = [f"in {failure.where}" if failure.where else None, failure.source and f"at {failure.source}"]
    error = failure.error.removeprefix("NeedsValues: ").rstrip(".")
    return f"{error} ({' '.join(filter(None, place))})" if any(place) else error


def _given(inputs: Inputs) -> list[torch.Tensor]:
    return list(nested.tensors((inputs.args, inputs.kwargs)).values())


def _has_values(runner: Branch, inputs: Inputs) -> bool:
    with runner.activated() as modules:
        offloaded = device_maps.offloaded(modules.values())
        held = (
            t for m in modules.values() for name, t in _held_by(m).items() if (id(m), name) not in offloaded
        )
        return not any(tensor.is_meta for tensor in (*held, *_given(inputs)))


def _attempt(
    run: Callable[[Branch, Inputs, bool], ObservedShapes], runner: Branch, inputs: Inputs
) -> ObservedShapes:
    seen = run(runner, inputs, any(tensor.requires_grad for tensor in _given(inputs)))
    if seen.failure and needs_gradients(seen.failure.error):
        return run(runner, inputs, True)
    return seen


def _infer(runner: Branch, inputs: Inputs, gradients: bool) -> ObservedShapes:
    try:
        private.VALUELESS.require()
    except Unsupported as lack:
        return ObservedShapes("inferred", failure=Failure(f"NeedsValues: {lack}", None, None, None, []))
    # The weights need no guard, which may copy them: nothing here can write into them.
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        seeded(runner.seed),
        runner.activated() as modules,
        restored([runner.model, *modules.values()]) as snapshot,
    ):
        usual, mode = placement_of(modules), ShapesOnly(snapshot.tensors)
        try:
            given = nested.map_tensors(
                lambda t: hollow_copy(t, dtype_for(t, usual)), (inputs.args, dict(inputs.kwargs))
            )
            device_maps.bypass_hooks(modules.values())
            _hollow_out(modules)
        except Exception as error:  # it becomes the reason for a real run
            return ObservedShapes("inferred", failure=Failure(one_line(error), None, None, None, []))
        seen = _watch(runner.model, modules, Inputs(*given), "inferred", mode.active())
    if mode.wanted and not (seen.failure and _lacks_values(seen.failure)):
        # The model caught the refusal, and may have gone a way that it never goes with values.
        seen.failure = Failure(f"NeedsValues: {mode.wanted} needs real values", None, None, None, [])
    return seen


def _hollow_out(modules: dict[str, nn.Module]) -> None:
    held = [
        (module, name, tensor) for module in modules.values() for name, tensor in _held_by(module).items()
    ]
    replacements = {id(tensor): hollow_copy(tensor) for _, _, tensor in held}
    for module, name, tensor in held:
        if isinstance(module, torch.jit.ScriptModule):
            private.set_script_attribute(module, name, replacements[id(tensor)])
        else:
            setattr(module, name, replacements[id(tensor)])


def _run_for_real(runner: Branch, inputs: Inputs, gradients: bool) -> ObservedShapes:
    with runner.restoring() as active:
        usual, given = placement_of(active.modules), list(map(placed_spec, _given(inputs)))

        def fitted(tensor: torch.Tensor) -> torch.Tensor:
            device = usual.device if usual.other_device(placed_spec(tensor), given) else None
            return tensor.to(device, dtype_for(tensor, usual))

        own = calling.copied(inputs, fitted)
        with torch.set_grad_enabled(gradients):
            return _watch(runner.model, active.modules, own, "real-run", nullcontext())


def _held_by(module: nn.Module) -> dict[str, torch.Tensor]:
    """A module's own parameters and buffers."""
    parameters, buffers, _ = private.registered(module)
    return {name: tensor for name, tensor in {**parameters, **buffers}.items() if tensor is not None}


def _held_in(modules: dict[str, nn.Module]) -> dict[str, torch.Tensor]:
    return {join(path, name): t for path, module in modules.items() for name, t in _held_by(module).items()}


def _watch(
    model: Callable[..., Any],
    modules: dict[str, nn.Module],
    inputs: Inputs,
    how: Literal["inferred", "real-run"],
    within: AbstractContextManager[Any],
) -> ObservedShapes:
    """The caller undoes whatever the call does to the model."""
    seen, entered = ObservedShapes(how), []

    def enter(path: str, *_: object) -> None:
        seen.calls[path] += 1
        entered.append(path)

    def leave(path: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        specs = {
            name: spec_of(t) for name, t in nested.tensors(output).items() if not nn.parameter.is_lazy(t)
        }
        seen.add_outputs(path, specs, innermost=entered[-1] == path)

    lazy = [path for path, tensor in _held_in(modules).items() if nn.parameter.is_lazy(tensor)]
    with ExitStack() as stack:
        for handle in hooks(modules, enter, leave):
            stack.callback(handle.remove)
        stack.enter_context(private.without_compilation())
        # The fused path of torch's transformer layers reads values, and passes their inner layers by.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with within:
                model(*inputs.args, **inputs.kwargs)
        except Exception as error:  # it becomes a note, or the reason for a real run
            seen.failure = sources.described(error, modules)
    now = _held_in(modules)
    seen.built = {p: now[p].numel() for p in lazy if p in now and not nn.parameter.is_lazy(now[p])}
    scripts = [module for module in modules.values() if isinstance(module, torch.jit.ScriptModule)]
    inside = {id(child) for script in scripts for child in private.submodules(script).values()}
    seen.hidden = {path for path, module in modules.items() if id(module) in inside and not seen.calls[path]}
    return seen
