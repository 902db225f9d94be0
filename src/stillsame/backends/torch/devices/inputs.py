"""Which inputs go to the device with the model. A user would leave some, such as lengths, on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import optree
import torch
from torch.nn.utils.rnn import PackedSequence

from stillsame.backends.torch import nested
from stillsame.backends.torch.arrays import is_inexact
from stillsame.core.runner import Inputs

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
