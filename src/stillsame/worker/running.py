"""One watched call of a model that is already in the wanted state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..portable import reachable
from ..portable.constants import WideConstants
from ..portable.framework import Framework, is_float
from ..portable.recorder import Stop
from ..portable.values import map_arrays, tensors_in
from . import sources
from .facts import placement
from .recorder import WrappingRecorder, intercepting, new_call


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def by_name(framework: Framework, model: Any, inputs: Arguments) -> dict[Any, Any]:
    """The arguments under the names that the model gives them."""
    parameters = framework.parameters(model) or ()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    positional = {names[i] if i < len(names) else i: value for i, value in enumerate(inputs.args)}
    return {**positional, **inputs.kwargs}


def run_once(
    framework: Framework, model: Any, modules: dict[str, Any], inputs: Arguments, plan: dict[str, Any]
) -> dict[str, Any]:
    """The model may write into `inputs`. The caller undoes whatever the call does to the model."""
    dtype, device = placement(framework, modules)
    if device != "cpu":
        plan = {**plan, "bounds": plan["bounds"] or "check"}
    wide = plan["precision"] == "float64"
    constants = WideConstants(dtype or "float32", plan["round_to"], plan["perturbation"]) if wide else None
    root = new_call(framework, ("", 0), model, None, {})
    if "" in modules:
        root.layer_type = framework.layer_type(modules[""])
    recorder = WrappingRecorder(framework, root, plan, constants)
    root.inputs = recorder.copier.tree(by_name(framework, model, inputs))
    if plan["watch_inputs"]:
        recorder.watch(by_name(framework, model, inputs))
    failure, steps = None, []

    def note(*step: Any) -> None:
        steps.append([*recorder.running.key, *step, sources.running_line(framework, _call.__code__)])

    try:
        with ExitStack() as stack:
            if plan["layers"] or plan["precision"] != "native":
                stack.enter_context(framework.unfused(list(modules.values())))
            if (
                plan["layers"]
                or wide
                or (plan["bounds"] and not any(map(framework.is_compiled, modules.values())))
            ):
                stack.enter_context(intercepting(framework, modules, recorder.intercepted))
            if constants is not None:
                inputs = map_arrays(framework, lambda array: _lifted(framework, array, constants), inputs)
                stack.enter_context(in_float64(framework, model, modules, constants))
            if plan.get("steps"):
                stack.enter_context(framework.watching_operators(note))
            _call(framework, model, modules, inputs, plan, recorder)
    except Stop:
        pass
    except Exception as error:  # whatever the model raises is a finding about the model
        failure = sources.failure_of(framework, error, modules)
    run: dict[str, Any] = {
        "root": root.as_data(),
        "failure": failure,
        "written_inputs": recorder.written_inputs,
        "steps": steps,
    }
    if constants is not None:
        run["arithmetic"] = [list(constants.used), list(constants.narrow_casts), constants.partly_native]
    return run


@contextmanager
def in_float64(
    framework: Framework, model: Any, modules: dict[str, Any], constants: WideConstants
) -> Iterator[None]:
    held = reachable.everything(framework, [model, *modules.values()], through_functions=True)
    tensors = [t for t in held if isinstance(t, framework.tensor_type) and is_float(framework.dtype(t))]
    with framework.unfused(list(modules.values())), framework.widened(tensors, constants):
        yield


def _call(
    framework: Framework,
    model: Any,
    modules: dict[str, Any],
    inputs: Arguments,
    plan: dict[str, Any],
    recorder: WrappingRecorder,
) -> None:
    def forward() -> list[Any]:
        output = framework.call(model, *inputs, gradients=plan["backward"] or plan["with_gradients"])
        recorder.finish(output)
        return list(tensors_in(framework, output).values())

    trainable = [held.tensor for held in reachable.held_in(framework, modules).values() if held.trainable]
    if plan["backward"] and trainable:
        framework.gradients(trainable, forward)
    else:
        forward()


def _lifted(framework: Framework, array: Any, constants: WideConstants) -> Any:
    if isinstance(array, np.ndarray):
        return constants.wide(array) if array.dtype.kind == "f" else array
    if not is_float(framework.dtype(array)):
        return array
    return framework.tensor(constants.wide(framework.array(array)), "float64", framework.device(array))
