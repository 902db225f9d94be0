"""The weights of a target: those of a checkpoint, or of any other that gives a PyTorch model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch

from stillsame.backends.checkpoints.files import open_checkpoint
from stillsame.backends.checkpoints.memory import state_dicts_in, weights_of
from stillsame.backends.registry import Opened
from stillsame.core.progress import announce
from stillsame.core.tensors import Checkpoint
from stillsame.core.values import join
from stillsame.errors import UsageError
from stillsame.targets.load import load_target
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Target, Trust
from stillsame.weights.keys import paired_keys
from stillsame.wording import listing, suggestion

StateDicts = dict[str, Checkpoint]
"""By the entry of a training checkpoint that nests each, or under "" for a bare one."""


def load_state_dicts(spec: TargetSpec, trust: Trust) -> tuple[StateDicts, Target]:
    if spec.kind != "weights":
        target = load_target(spec, trust)
        model = target.model.module if isinstance(target.model, Opened) else target.model
        if not isinstance(model, torch.nn.Module):
            raise UsageError(
                f"Weights are read from checkpoints and PyTorch models, and {spec.label} is neither. "
                "Compare outputs instead; to run a checkpoint, write model.py:build,weights=FILE."
            )
        widened = spec.kind == "pretrained" and "dtype" not in spec.arguments
        return {"": replace(weights_of(model, spec.label), widened=widened)}, target
    if unknown := [name for name in spec.arguments if name != "entry"] + ["weights"] * bool(spec.weights):
        raise UsageError(
            f"{spec.label} is a checkpoint, which takes no {unknown[0]}=. Its one argument is entry=."
        )
    announce(f"opening {spec.label}")
    if spec.model is not None:
        found = state_dicts_in(spec.model, spec.label)
    else:
        found = open_checkpoint(Path(spec.location), trust_pickle=trust.pickle)
    if "entry" in spec.arguments:
        if (entry := str(spec.arguments["entry"])) not in found:
            choices = suggestion(entry, filter(None, found))
            raise UsageError(f"{spec.label} nests no state dict under {entry!r}. {choices}")
        found = {entry: found[entry]}
    return found, Target(spec, None)


def counterparts(a: StateDicts, b: StateDicts, labels: tuple[str, str]) -> tuple[Checkpoint, Checkpoint]:
    """All of two files with several state dicts. Else the one that has most in common with the other side."""
    if len(a) > 1 and len(b) > 1:
        return whole(a, labels[0]), whole(b, labels[1])
    return _closest(a, b, labels[0]), _closest(b, a, labels[1])


def whole(found: StateDicts, label: str) -> Checkpoint:
    """Of several state dicts, each key starts with its entry."""
    if len(found) == 1:
        return _one_of(found, next(iter(found)), label)
    return Checkpoint(
        {join(entry, key): tensor for entry, part in found.items() for key, tensor in part.tensors.items()},
        [join(entry, key) for entry, part in found.items() for key in part.unreadable],
        [note for part in found.values() for note in part.notes],
    )


def _closest(found: StateDicts, others: StateDicts, label: str) -> Checkpoint:
    together = whole(found, label)
    if len(found) == 1:
        return together
    ((name, other),) = others.items()

    def shared(checkpoint: Checkpoint) -> int:
        return len(paired_keys(checkpoint.tensors, other.tensors).pairs)

    best = max(found, key=lambda entry: (shared(found[entry]), entry == name))
    return together if shared(together) > shared(found[best]) else _one_of(found, best, label)


def _one_of(found: StateDicts, entry: str, label: str) -> Checkpoint:
    if not entry:
        return found[entry]
    note = f"The weights were taken from the {entry!r} entry of {label}."
    if rest := [name for name in found if name != entry]:
        note += f" Not compared: {listing(map(repr, rest))}. To choose, write {label},entry={rest[0]}."
    return replace(found[entry], notes=[note, *found[entry].notes])
