"""Finds every tensor on the wrong device, one run for each, with the inputs placed as a user would."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import optree
import torch
from torch.nn.utils.rnn import PackedSequence

from stillsame.backends.torch import nested
from stillsame.backends.torch.arrays import is_inexact
from stillsame.backends.torch.devices.operations import DEVICE, PLAIN_DEVICE
from stillsame.backends.torch.devices.simulation import REFUSAL, Simulation
from stillsame.backends.torch.devices.tags import Tags
from stillsame.core.run import Failure
from stillsame.core.runner import Inputs
from stillsame.core.structure import Diagnosis, Stray

Kept = frozenset[str]
"""The paths of inputs that stay on the CPU."""

_MOST_CHOICES = 8


def _parts(inputs: Inputs) -> Any:
    return inputs.args, dict(inputs.kwargs)


def _batch_sizes(inputs: Inputs) -> set[int]:
    leaves = optree.tree_leaves(_parts(inputs), is_leaf=lambda value: isinstance(value, PackedSequence))
    return {id(leaf.batch_sizes) for leaf in leaves if isinstance(leaf, PackedSequence)}


def choices(inputs: Inputs) -> list[Kept]:
    """What a user might keep on the CPU, starting with nothing."""
    tensors, fixed = nested.tensors(_parts(inputs)), _batch_sizes(inputs)
    whole = [path for path, t in tensors.items() if not is_inexact(t.dtype) and id(t) not in fixed]
    whole.sort(key=lambda path: tensors[path].ndim)
    flat = [path for path in whole if tensors[path].ndim <= 1]
    options = [[], flat, *([path] for path in whole[:_MOST_CHOICES]), whole]
    return list(dict.fromkeys(map(frozenset, options)))


def distributed(inputs: Inputs, kept: Kept, send: Callable[[torch.Tensor, bool], torch.Tensor]) -> Inputs:
    """Each tensor after `send(tensor, stays_on_cpu)`."""
    staying = _batch_sizes(inputs) | {id(t) for p, t in nested.tensors(_parts(inputs)).items() if p in kept}
    return Inputs(*nested.map_tensors(lambda tensor: send(tensor, id(tensor) in staying), _parts(inputs)))


Attempt = Callable[[Simulation, Kept], Failure | None]

_MOST_STRAYS = 12
_UNSEEN = "part of the model runs outside Python, as TorchScript or an extension does"


def diagnose(attempt: Attempt, tags: Tags, inputs: Inputs) -> Diagnosis:
    found = _with_best_inputs(attempt, tags, inputs, DEVICE)
    if found.failure is None:
        return found
    plain = _with_best_inputs(attempt, tags, inputs, PLAIN_DEVICE)
    if plain.failure is not None or len(plain.strays) < len(found.strays):
        return found
    return replace(plain, unseen=f"the model's CUDA-only code raises {found.failure}; the rest of it runs")


def _with_best_inputs(attempt: Attempt, tags: Tags, inputs: Inputs, device: torch.device) -> Diagnosis:
    """The model is judged with the placement of its inputs that suits it best."""
    first, *others = choices(inputs)
    best = _search(attempt, tags, first, device)
    for kept in others:
        if not best.strays and not best.failure:
            break
        found = _search(attempt, tags, kept, device)
        usable = not found.failure and all(stray.origin.nature != "input" for stray in found.strays)
        if usable and (best.failure or len(found.strays) < len(best.strays)):
            best = found
    return best


def _search(attempt: Attempt, tags: Tags, kept: Kept, device: torch.device) -> Diagnosis:
    strays: dict[str, Stray] = {}
    while True:
        simulation = Simulation(Tags(tags), excused=set(strays), device=device)
        failure = attempt(simulation, kept)
        stray = simulation.refused if failure and REFUSAL in failure.error else None
        if stray is None or len(strays) == _MOST_STRAYS:
            break
        strays[stray.origin.group] = stray
        if kept and stray.origin.nature == "input":  # that input belongs on the device after all
            return Diagnosis([stray])
    placed = dict.fromkeys([*(found.origin for found in strays.values()), *simulation.let_through])
    for group, found in strays.items():
        places = dict.fromkeys(origin.where for origin in placed if origin.group == group)
        strays[group] = replace(found, also_at=tuple(places)[1:])
    proof = Simulation(Tags(tags), placed=placed, device=device)
    return Diagnosis(
        list(strays.values()),
        confirmed=bool(strays) and attempt(proof, kept) is None,
        failure=failure.error if failure and stray is None else None,
        unseen=_UNSEEN if simulation.unseen else None,
    )
