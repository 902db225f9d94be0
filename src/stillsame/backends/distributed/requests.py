"""What rank 0 asks of every rank. Each function gets that rank's own objects first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from stillsame.backends.distributed.team import Held
from stillsame.core.capabilities.differentiation import Wanted
from stillsame.core.run import Run
from stillsame.core.runner import Inputs, Plan
from stillsame.core.state import Attribute, AttributePair
from stillsame.core.values import Tree
from stillsame.errors import StepFailed

MODEL, REFERENCE, BATCHES = "model", "reference", "batches"


class Own(NamedTuple):
    """Names something that cannot be sent, and that each rank has its own of."""

    key: object


class AttributeOf(NamedTuple):
    """Likewise for an attribute of a runner."""

    key: object
    path: str


@dataclass(frozen=True)
class Unread:
    """In place of an attribute's `read`, which would take the whole model along."""

    def __call__(self, round_to: str | None) -> Tree:
        return {}


def ask(held: Held, key: object, step: str, *arguments: object) -> Any:
    return getattr(held[key], step)(*(held[a.key] if isinstance(a, Own) else a for a in arguments))


def derive(held: Held, new: object, key: object, step: str, *arguments: object) -> Any:
    """Keep the runner that a step leads to, and answer with whatever else it returns."""
    result = ask(held, key, step, *arguments)
    if hasattr(result, "runner"):
        held[new] = result.runner
        return replace(result, runner=None)
    held[new], rest = result if isinstance(result, tuple) else (result, None)
    return rest


def backward(held: Held, key: object, wanted: Wanted, step: Callable[..., Any], *arguments: object) -> Any:
    """Another request, made of the runner's backward pass."""
    held["backward"] = held[key].backward(wanted)
    try:
        return step(held, "backward", *arguments)
    finally:
        del held["backward"]


def attributes(held: Held, key: object) -> dict[str, Attribute]:
    if (key, "attributes") not in held:
        held[key, "attributes"] = held[key].model_state().attributes
    found: dict[str, Attribute] = held[key, "attributes"]
    return found


def read(held: Held, key: object, path: str, round_to: str | None) -> Tree:
    attribute = attributes(held, key).get(path)
    return attribute.read(round_to) if attribute else {}


def run(held: Held, key: object, inputs: Inputs, plan: Plan) -> Run:
    def own(pair: AttributePair) -> AttributePair:
        if pair.a is not None and isinstance(handle := pair.a.handle, AttributeOf):
            return AttributePair(attributes(held, handle.key).get(handle.path), pair.a)
        return pair

    edits = replace(plan.edits, attributes=tuple(map(own, plan.edits.attributes)))
    made: Run = held[key].run(inputs, replace(plan, edits=edits))
    return made


def call_mistake(held: Held, key: object, inputs: Inputs, error: str, rank: bool) -> str | None:
    mistake: str | None = held[key].call_mistake(inputs, error, rank=rank)
    return mistake


def require_folder(held: Held, folder: Path) -> None:
    if not folder.is_dir():
        raise StepFailed(f"{folder} cannot be seen from here; set TMPDIR to a folder that all ranks share")
