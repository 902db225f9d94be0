"""Builds the model that a spec names, on the device that is asked for."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import optree
import torch

from stillsame.backends.registry import Opened, open_file, open_object
from stillsame.core import progress
from stillsame.errors import UsageError, one_line
from stillsame.targets.lfs import refuse_pointers
from stillsame.targets.libraries import for_another_interpreter, load_saved
from stillsame.targets.pretrained import is_transformers_model
from stillsame.targets.python import load_python
from stillsame.targets.remote_proxy import load_remote
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Repository, Target, Trust
from stillsame.targets.weights import load_weights


def load_target(
    spec: TargetSpec, trust: Trust, device: str | None = None, python: str | Path | None = None
) -> Target:
    if spec.kind in ("gguf", "server"):
        what, other = ("a GGUF file", "summary") if spec.kind == "gguf" else ("a server", "record")
        raise UsageError(
            f"{spec.label} is {what}, which only compare and {other} take. "
            f"Write: stillsame compare hf:OWNER/NAME {spec.label}"
        )
    if spec.kind == "weights":
        raise UsageError(
            f"{spec.label} is a checkpoint, which has no code to run. Load it into its model and pass that; "
            f"on the command line, write model.py:build,weights={spec.label}."
        )
    progress.announce(f"loading {spec.label}")
    if python is not None:
        plain, notes = for_another_interpreter(spec)
        target = load_remote(plain, trust, device, python)
        return replace(target, spec=spec, notes=[*notes, *target.notes])
    place = None if device is None else usable_device(device)
    if spec.kind == "exported":
        if place is not None and place.type != "cpu":
            raise UsageError(
                f"--device {device} cannot move the exported file {spec.label}. "
                "Give --device cpu for its side."
            )
        return Target(spec, _opened(Path(spec.location), trust, spec.arguments))
    if spec.kind == "pretrained":
        target = load_saved(spec, trust)
    else:
        target = Target(spec, spec.model) if spec.kind == "object" else load_python(spec)
        if is_transformers_model(target.model) and getattr(target.model, "name_or_path", None):
            target.repository = Repository(
                target.model.name_or_path, {"trust_remote_code": trust.remote_code}
            )
    if spec.weights is not None:
        load_weights(target, spec.weights, trust)
    if place is not None:
        move_target(target, place)
    target.model = open_object(target.model) or target.model
    return target


def _opened(path: Path, trust: Trust, arguments: dict[str, Any]) -> Opened:
    try:
        return open_file(path, trust_pickle=trust.pickle, arguments=arguments)
    except UsageError:
        # Large weights lie beside the graph, as model.onnx.data or model.onnx_data.
        refuse_pointers(*(other for other in path.parent.iterdir() if other.name.startswith(path.name)))
        raise


def load_pair(
    specs: tuple[TargetSpec, TargetSpec],
    trust: Trust,
    devices: tuple[str | None, str | None],
    pythons: tuple[Path | None, Path | None] = (None, None),
) -> tuple[Target, Target]:
    # A file goes last: it may need operators or output classes that the other side's imports register.
    order = sorted((0, 1), key=lambda side: specs[side].kind == "exported")
    loaded = {side: load_target(specs[side], trust, devices[side], pythons[side]) for side in order}
    a, b = loaded[0], loaded[1]
    # Setting up the second side has then changed the first, and any two settings would be `same`.
    set_in_place = specs[0].weights != specs[1].weights or devices[0] != devices[1]
    if (a.model is b.model and specs[0] != specs[1] and specs[0].kind != "object") or (
        set_in_place and _share_weights(a.model, b.model)
    ):
        raise UsageError(
            f"Both targets gave the same model or layers in memory, so loading one changed the other. "
            f"Build the model inside {b.spec.label}, anew on each call."
        )
    return a, b


def _share_weights(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.nn.Module) or not isinstance(b, torch.nn.Module):
        return False
    return a is b or not set(map(id, a.parameters())).isdisjoint(map(id, b.parameters()))


def usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    # Each back end has its own way of being absent: an assertion, a missing module, a runtime error.
    except Exception as error:
        raise UsageError(
            f"--device {name} cannot be used here ({one_line(error, 100)}). "
            "Name a device that this machine has, such as cpu, cuda:0 or mps."
        ) from None
    return device


def move_target(target: Target, device: torch.device) -> None:
    if not isinstance(target.model, torch.nn.Module):
        raise UsageError(f"--device needs a torch.nn.Module, but {target.spec.label} gave a plain callable.")
    try:
        target.model.to(device)
    except Exception as error:
        raise UsageError(f"{target.spec.label} could not be moved to {device}: {one_line(error)}") from error
    target.inputs = moved(target.inputs, device)
    if (fresh := target.fresh) is not None:
        target.fresh = lambda: moved(fresh(), device)


def moved(value: Any, device: torch.device) -> Any:
    # Whatever has `.to` moves itself: a PackedSequence knows to leave its batch sizes on the CPU.
    def movable(node: Any) -> bool:
        return callable(getattr(node, "to", None))

    return optree.tree_map(lambda leaf: leaf.to(device) if movable(leaf) else leaf, value, is_leaf=movable)
