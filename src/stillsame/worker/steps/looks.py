"""Steps that leave the model as it is."""

from __future__ import annotations

from typing import Any

from ...portable import parcels
from ...portable.attributes import structure_of
from ...portable.values import Tree, replaced, tensors_in
from .. import attributes, sources
from ..environment import describe
from ..inventory import placement
from ..outline import form_of, outline_of
from ..recorder import new_call
from ..running import Inputs, by_name, run_once
from ..stage import Runner

STEPS = ("run", "model_state", "structure", "outline", "environment", "edited_inputs")


def run(runner: Runner, inputs: dict[str, Any], plan: dict[str, Any]) -> dict[str, Any]:
    result = _run(runner, inputs, {**plan, "with_gradients": False})
    if result["failure"] and "require grad" in result["failure"]["error"]:  # it differentiates in its forward
        return _run(runner, inputs, {**plan, "with_gradients": True})
    return result


def _run(runner: Runner, inputs: dict[str, Any], plan: dict[str, Any]) -> dict[str, Any]:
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


def _value(runner: Runner, edit: dict[str, Any]) -> Any:
    if "source" in edit:
        number, names = edit["source"]
        source = Runner(runner.stage, runner.stage.held[number], names=names)
        return attributes.value_of(runner.framework, source.look()[edit["module"]], edit["name"])
    if "parcel" in edit:
        device = placement(runner.framework, runner.look())[1]
        return parcels.unpacked(runner.framework, edit["parcel"], device)
    return None


def model_state(runner: Runner) -> dict[str, Any]:
    return attributes.take_model_state(runner.framework, runner.look())


def structure(runner: Runner) -> dict[str, Any]:
    return structure_of(runner.framework, runner.look())


def outline(runner: Runner, inputs: dict[str, Any] | None) -> list[Any]:
    framework, modules = runner.framework, runner.look()
    given = {} if inputs is None else by_name(framework, runner.model, runner.given(inputs, modules))
    return [
        outline_of(framework, modules),
        {p: form_of(framework, t) for p, t in tensors_in(framework, given).items()},
    ]


def environment(runner: Runner) -> dict[str, str]:
    return describe(runner.framework, runner.look())


def edited_inputs(runner: Runner, inputs: dict[str, Any], values: Tree) -> dict[str, Any]:
    given = runner.given(inputs, runner.look())
    named = by_name(runner.framework, runner.model, given)
    new = replaced(runner.framework, named, values)
    positional = tuple(new[name] for name in list(named)[: len(given.args)])
    return runner.stage.shared(Inputs(positional, {name: new[name] for name in given.kwargs}))
