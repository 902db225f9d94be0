"""`--device`: puts a target's model and inputs there."""

from __future__ import annotations

from typing import Any

import optree
import torch

from stillsame.cli.targets.target import Target
from stillsame.errors import UsageError, one_line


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
