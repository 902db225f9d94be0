"""Builds the model that a spec names."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from stillsame.backends.registry import open_file
from stillsame.cli.targets.devices import move_target, usable_device
from stillsame.cli.targets.pretrained import is_transformers_model
from stillsame.cli.targets.pretrained.model import load_pretrained
from stillsame.cli.targets.python import load_python
from stillsame.cli.targets.remote import load_foreign
from stillsame.cli.targets.spec import TargetSpec
from stillsame.cli.targets.target import Repository, Target, Trust
from stillsame.cli.targets.weights import load_weights
from stillsame.core import progress
from stillsame.errors import UsageError


def load_target(
    spec: TargetSpec, trust: Trust, device: str | None = None, python: str | Path | None = None
) -> Target:
    progress.announce(f"loading {spec.label}")
    if python is not None:
        return load_foreign(spec, trust, device, python)
    place = None if device is None else usable_device(device)
    if spec.kind == "exported":
        if place is not None and place.type != "cpu":
            raise UsageError(
                f"--device {device} cannot move the exported file {spec.label}. "
                "Give --device cpu for its side."
            )
        return Target(spec, open_file(Path(spec.location), trust_pickle=trust.pickle))
    if spec.kind == "pretrained":
        target = load_pretrained(spec, trust)
    else:
        target = load_python(spec)
        if is_transformers_model(target.model) and target.model.name_or_path:
            target.repository = Repository(
                target.model.name_or_path, {"trust_remote_code": trust.remote_code}
            )
    if spec.weights is not None:
        load_weights(target, spec.weights, trust)
    if place is not None:
        move_target(target, place)
    return target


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
    if (a.model is b.model and specs[0] != specs[1]) or (set_in_place and _share_weights(a.model, b.model)):
        raise UsageError(
            f"Both targets gave the same model or layers in memory, so loading one changed the other. "
            f"Build the model inside {b.spec.label}, anew on each call."
        )
    return a, b


def _share_weights(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.nn.Module) or not isinstance(b, torch.nn.Module):
        return False
    return a is b or not set(map(id, a.parameters())).isdisjoint(map(id, b.parameters()))
