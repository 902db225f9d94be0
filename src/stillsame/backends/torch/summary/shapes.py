"""Finds each layer's output shapes: by inference if the model allows it, else by a real run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import nn

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.run import calling
from stillsame.backends.torch.runner import TorchRunner
from stillsame.backends.torch.state.generators import seeded
from stillsame.backends.torch.state.snapshot import restored
from stillsame.backends.torch.summary.fitting import Fit
from stillsame.backends.torch.summary.hollow import ShapesOnly, stand_in
from stillsame.backends.torch.summary.watch import Seen, held_by, held_in, watch
from stillsame.core.run import Failure
from stillsame.core.runner import Inputs
from stillsame.errors import Unsupported, UsageError, one_line


def find_shapes(runner: TorchRunner, inputs: Inputs) -> Seen:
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


def _has_values(runner: TorchRunner, inputs: Inputs) -> bool:
    with runner.activated() as modules:
        return not any(tensor.is_meta for tensor in (*held_in(modules).values(), *_given(inputs)))


def _attempt(run: Callable[[TorchRunner, Inputs, bool], Seen], runner: TorchRunner, inputs: Inputs) -> Seen:
    seen = run(runner, inputs, any(tensor.requires_grad for tensor in _given(inputs)))
    if seen.failure and "require grad" in seen.failure.error:  # it differentiates inside its forward
        return run(runner, inputs, True)
    return seen


def _infer(runner: TorchRunner, inputs: Inputs, gradients: bool) -> Seen:
    try:
        private.VALUELESS.require()
    except Unsupported as lack:
        return Seen("inferred", failure=Failure(f"NeedsValues: {lack}", None, None, None, []))
    # Not a visit, which may copy the weights: nothing here can write into them.
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        seeded(runner.seed),
        runner.activated() as modules,
        restored([runner.model, *modules.values()]) as snapshot,
    ):
        fit, mode = Fit.of(modules), ShapesOnly(snapshot.tensors)
        try:
            given = nested.map_tensors(
                lambda t: stand_in(t, fit.dtype_for(t)), (inputs.args, dict(inputs.kwargs))
            )
            _hollow_out(modules)
        except Exception as error:  # it becomes the reason for a real run
            return Seen("inferred", failure=Failure(one_line(error), None, None, None, []))
        seen = watch(runner.model, modules, Inputs(*given), "inferred", mode.active())
    if mode.wanted and not (seen.failure and _lacks_values(seen.failure)):
        # The model caught the refusal, and may have gone a way that it never goes with values.
        seen.failure = Failure(f"NeedsValues: {mode.wanted} needs real values", None, None, None, [])
    return seen


def _hollow_out(modules: dict[str, nn.Module]) -> None:
    held = [(module, name, tensor) for module in modules.values() for name, tensor in held_by(module).items()]
    stand_ins = {id(tensor): stand_in(tensor) for _, _, tensor in held}
    for module, name, tensor in held:
        if isinstance(module, torch.jit.ScriptModule):
            private.set_script_attribute(module, name, stand_ins[id(tensor)])
        else:
            setattr(module, name, stand_ins[id(tensor)])


def _run_for_real(runner: TorchRunner, inputs: Inputs, gradients: bool) -> Seen:
    with runner.visit() as visit:
        fit, given = Fit.of(visit.modules), _given(inputs)

        def fitted(tensor: torch.Tensor) -> torch.Tensor:
            device = fit.usual.device if fit.other_device(tensor, given) else None
            return tensor.to(device, fit.dtype_for(tensor))

        own = calling.copied(inputs, fitted)
        with torch.set_grad_enabled(gradients):
            return watch(runner.model, visit.modules, own, "real-run", nullcontext())
