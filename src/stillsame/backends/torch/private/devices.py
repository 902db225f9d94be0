"""What only the second device needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stillsame.backends.torch.private.needs import Need, expect
from stillsame.backends.torch.private.operators import probing, without_functions
from stillsame.backends.torch.private.tensors import storage_key

_DEEPEST_TRANSFORM = 64


def memory_of(tensor: torch.Tensor) -> tuple[int, object] | None:
    """A key that views share, and a weak handle that stops the key from being used again."""
    with without_functions():
        for _ in range(_DEEPEST_TRANSFORM):  # inside vmap or grad
            if not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                break
            tensor = torch._C._functorch.get_unwrapped(tensor)
        key = storage_key(tensor)
        if key is None:
            return None
        return key, torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())


@contextmanager
def without_tf32() -> Iterator[None]:
    """Torch has two sets of switches, and refuses to read the old once the new have been used."""
    backends: Any = torch.backends
    new = hasattr(backends.cudnn, "conv")
    holders = [
        backends.cuda.matmul,
        *([backends.cudnn.conv, backends.cudnn.rnn] if new else [backends.cudnn]),
    ]
    name, off = ("fp32_precision", "ieee") if new else ("allow_tf32", False)
    before = [getattr(holder, name) for holder in holders]
    try:
        for holder in holders:
            setattr(holder, name, off)
        yield
    finally:
        for holder, value in zip(holders, before, strict=True):
            setattr(holder, name, value)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Recurrent layers hand their weights to cuDNN once those claim to be on a GPU."""
    before = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)


def _probe() -> None:
    with probing() as tensor, without_cudnn():
        expect(not torch.backends.cudnn.enabled, "_set_cudnn_enabled")
        # Not through `vmap`, which on torch 2.6 imports the compiler, and in here that import would break.
        found = [memory_of(tensor), memory_of(torch._C._functorch._add_batch_dim(tensor, 0, 1))]
        expect({memory and memory[0] for memory in found} == {storage_key(tensor)}, "get_unwrapped")


SIMULATION = Need("simulating a second device", _probe)
