"""Tensors that a state dict hands out but no snapshot reaches: those in closures, globals or native objects.

They cannot be replaced by copies, so their values are exchanged instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.state.generators import kept
from stillsame.backends.torch.state.snapshot import KeptValues, restored, storage_keys
from stillsame.errors import raise_if_out_of_resources


class ExternalValues(NamedTuple):
    tensor: torch.Tensor
    values: torch.Tensor


def external_tensors(model: object, modules: Iterable[nn.Module]) -> dict[str, torch.Tensor]:
    """By their keys in the state dict. Whatever the model's hooks do on the way is undone."""
    # With several ranks, a state dict may be a collective.
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if distributed or not isinstance(model, nn.Module) or not any(map(private.has_own_state_dict, modules)):
        return {}
    with kept(), restored([model]) as snapshot, KeptValues(snapshot).restored():
        try:
            # Twice, since only memory that both hand out is the model's. The rest is made for the occasion.
            first, second = _plain_state(model), _plain_state(model)
        except Exception as error:  # the checks that save the model report this
            raise_if_out_of_resources(error)
            return {}
        lasting = set(map(private.storage_key, second.values())) - storage_keys(snapshot) - {None}
        return {key: tensor.data for key, tensor in first.items() if private.storage_key(tensor) in lasting}


def _plain_state(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        path: tensor
        for key, value in model.state_dict().items()
        for path, tensor in nested.leaves(value, str(key))
        if type(tensor) in (torch.Tensor, nn.Parameter)
        and not tensor.is_meta
        and not private.is_freed(tensor)
    }


def values_of(tensors: Iterable[torch.Tensor]) -> tuple[ExternalValues, ...]:
    return tuple(ExternalValues(tensor, tensor.clone()) for tensor in tensors)


def put_in(external: Sequence[ExternalValues]) -> None:
    for tensor, values in external:
        with torch.inference_mode(tensor.is_inference()):
            tensor.copy_(values)


@contextmanager
def values_restored(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    before = values_of(tensors)
    try:
        yield
    finally:
        put_in(before)
