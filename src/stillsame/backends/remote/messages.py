"""Plans into the worker's plain data, and its answers into runs, states and structures."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from stillsame.backends.remote.link import HERE, RemoteHandle, WorkerLink
from stillsame.core.run import (
    Arithmetic,
    Call,
    CallKey,
    Failure,
    Operand,
    Operator,
    OperatorKey,
    Run,
    SourceLine,
)
from stillsame.core.runner import Plan
from stillsame.core.state import Attribute, AttributePair, ModelState
from stillsame.core.structure import Hook, LayerFacts, ModelStructure, TensorFacts
from stillsame.core.values import Array, Label, Opaque, Tree
from stillsame.portable import parcels
from stillsame.portable.constants import rounded

_BAD_INDICES = re.compile(r"index out of range|is out of (bounds?|range)|outside a table|Expected idx")


@dataclass(frozen=True, eq=False, kw_only=True)
class _HeldAttribute(Attribute):
    """Its handle is a copy. Its own worker has the original, which may be a function or a generator."""

    link: WorkerLink
    state: RemoteHandle
    names: dict[str, str] | None


def of_tree(tree: Tree) -> dict[str, Any]:
    return {path: ["array", leaf.data, leaf.dtype] for path, leaf in tree.items() if isinstance(leaf, Array)}


def of_plan(plan: Plan, link: WorkerLink) -> dict[str, Any]:
    perturbation = plan.perturbation and {
        "trial": plan.perturbation.trial,
        "results": plan.perturbation.results,
        "spare": [
            link.constants[fingerprint] for fingerprint in plan.perturbation.spare & link.constants.keys()
        ],
    }
    plain = ("precision", "layers", "round_to", "until", "bounds", "watch_inputs", "backward")
    return {
        **{name: getattr(plan, name) for name in plain},
        "perturbation": perturbation,
        "steps": plan.operators and not plan.edits.rewrites,
        "attributes": [edit for pair in plan.edits.attributes if (edit := _of_pair(pair, link))],
        "feed": [[key, of_tree(tree)] for key, tree in plan.edits.feed.items()],
        "swap": [[key, of_tree(tree)] for key, tree in plan.edits.swap.items()],
    }


def _of_pair(pair: AttributePair, link: WorkerLink) -> dict[str, Any] | None:
    """None for a value that cannot be sent. It then mends nothing, and is not blamed."""
    attribute, place = pair.a, {"module": pair.attribute.module, "name": pair.attribute.name}
    if attribute is None:
        return place
    if isinstance(attribute, _HeldAttribute) and attribute.link is link:
        return {**place, "source": [attribute.state.number, attribute.names]}
    unsent: list[str] = []
    parcel = parcels.packed(HERE, attribute.handle, unsent)
    return None if unsent else {**place, "parcel": parcel}


class Trees:
    """A comparison tells by identity that one layer's output is the next one's input."""

    def __init__(self) -> None:
        self._arrays: dict[int, Array] = {}

    def __call__(self, leaves: dict[str, Any]) -> Tree:
        return {
            path: self._arrays.setdefault(id(value), Array(value, dtype))
            if kind == "array"
            else (Label if kind == "label" else Opaque)(value)
            for path, (kind, value, dtype) in leaves.items()
        }


def to_failure(failure: dict[str, Any] | None) -> Failure | None:
    if failure is None:
        return None
    return Failure(**failure, is_about_indices=_BAD_INDICES.search(failure["error"]) is not None)


def to_run(answer: dict[str, Any], link: WorkerLink) -> Run:
    tree = Trees()

    def to_call(call: dict[str, Any]) -> Call:
        return Call(
            CallKey(*call["key"]),
            call["layer_type"],
            call["source"],
            call["call_site"],
            tree(call["inputs"]),
            None if call["outputs"] is None else tree(call["outputs"]),
            [to_call(child) for child in call["children"]],
        )

    constants, casts, partly_native = answer.get("arithmetic", ([], [], False))
    # Hashed here, since Python's hash of a tuple changed after 3.7.
    fingerprints = {hash(tuple(constant)): constant for constant in constants}
    link.constants.update(fingerprints)
    return Run(
        to_call(answer["root"]),
        to_failure(answer["failure"]),
        answer["changed_state"],
        Arithmetic(frozenset(fingerprints), frozenset(casts), partly_native=partly_native),
        written_inputs={path: CallKey(*key) for path, key in answer["written_inputs"].items()},
        steps=[_to_step(*step) for step in answer["steps"]],
    )


def _to_step(
    path: str, occurrence: int, name: str, arguments: dict[str, Any], view: bool, line: list[str] | None
) -> Operator:
    named = {n: Operand(None, tuple(x["shape"])) if isinstance(x, dict) else x for n, x in arguments.items()}
    return Operator(
        OperatorKey(path, name, 0), None, (), named, occurrence, view, SourceLine(*line) if line else None
    )


def to_model_state(
    answer: dict[str, Any], link: WorkerLink, state: RemoteHandle, names: dict[str, str] | None
) -> ModelState:
    tree = Trees()
    attributes = (
        _HeldAttribute(
            **facts,
            read=partial(_read, tree(leaves), facts["role"] in ("parameter", "buffer", "tensor")),
            handle=parcels.unpacked(HERE, parcel),
            link=link,
            state=state,
            names=names,
        )
        for facts, leaves, parcel in answer["attributes"]
    )
    return ModelState({attribute.path: attribute for attribute in attributes}, answer["layer_types"])


def _read(tree: Tree, holds_tensors: bool, round_to: str | None) -> Tree:
    if round_to is None or not holds_tensors:
        return tree
    return {
        p: Array(rounded(x.data, round_to), x.dtype) if isinstance(x, Array) else x for p, x in tree.items()
    }


def to_structure(answer: dict[str, Any]) -> ModelStructure:
    layers = {
        path: LayerFacts(**{**layer, "hooks": [Hook(*hook) for hook in layer["hooks"]]})
        for path, layer in answer["layers"].items()
    }
    tensors = {
        path: TensorFacts(**facts, gradient=0.0, handle=None) for path, facts in answer["tensors"].items()
    }
    return ModelStructure(layers, tensors, {}, None)
