"""Steps that leave the model as it is."""

from __future__ import annotations

from typing import Any

from .. import census as slots
from .. import parcels, sources
from ..environment import describe
from ..inventory import placement, take_inventory
from ..outline import form_of, outline_of
from ..recorder import new_call
from ..running import Inputs, by_name, run_once
from ..stage import Subject
from ..values import Tree, replaced, tensors_in

STEPS = ("run", "census", "inventory", "outline", "environment", "edited_inputs")


def run(subject: Subject, inputs: dict[str, Any], plan: dict[str, Any]) -> dict[str, Any]:
    result = _run(subject, inputs, {**plan, "with_gradients": False})
    if result["failure"] and "require grad" in result["failure"]["error"]:  # it differentiates in its forward
        return _run(subject, inputs, {**plan, "with_gradients": True})
    return result


def _run(subject: Subject, inputs: dict[str, Any], plan: dict[str, Any]) -> dict[str, Any]:
    framework = subject.framework
    values = [_value(subject, edit) for edit in plan["slots"]]  # first, as it puts other states on
    modules = subject.enter()
    try:
        for edit, value in zip(plan["slots"], values):
            if "source" in edit or "parcel" in edit:
                slots.put_in(framework, modules[edit["module"]], edit["name"], subject.taking(value, modules))
            else:
                slots.take_out(modules[edit["module"]], edit["name"])
    except Exception as error:  # a value that does not fit mends nothing
        root = new_call(framework, ("", 0), subject.model, None, {})
        result = {
            "root": root,
            "failure": sources.failure_of(framework, error, modules),
            "written_inputs": {},
        }
    else:
        result = run_once(framework, subject.model, modules, subject.prepare(inputs, modules), plan)
    return {**result, "changed_state": subject.leave()}


def _value(subject: Subject, edit: dict[str, Any]) -> Any:
    if "source" in edit:
        number, names = edit["source"]
        source = Subject(subject.stage, subject.stage.held[number], names=names)
        return slots.value_of(subject.framework, source.look()[edit["module"]], edit["name"])
    if "parcel" in edit:
        device = placement(subject.framework, subject.look())[1]
        return parcels.unpacked(subject.framework, edit["parcel"], device)
    return None


def census(subject: Subject) -> dict[str, Any]:
    return slots.take_census(subject.framework, subject.look())


def inventory(subject: Subject) -> dict[str, Any]:
    return take_inventory(subject.framework, subject.look())


def outline(subject: Subject, inputs: dict[str, Any] | None) -> list[Any]:
    framework, modules = subject.framework, subject.look()
    given = {} if inputs is None else by_name(framework, subject.model, subject.given(inputs, modules))
    return [
        outline_of(framework, modules),
        {p: form_of(framework, t) for p, t in tensors_in(framework, given).items()},
    ]


def environment(subject: Subject) -> dict[str, str]:
    return describe(subject.framework, subject.look())


def edited_inputs(subject: Subject, inputs: dict[str, Any], values: Tree) -> dict[str, Any]:
    given = subject.given(inputs, subject.look())
    named = by_name(subject.framework, subject.model, given)
    new = replaced(subject.framework, named, values)
    positional = tuple(new[name] for name in list(named)[: len(given.args)])
    return subject.stage.shared(Inputs(positional, {name: new[name] for name in given.kwargs}))
