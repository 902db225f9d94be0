"""The APIs that torch keeps private and that only the second device needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from stillsame.backends.torch import private


def memory_of(tensor: torch.Tensor) -> tuple[int, object] | None:
    """A key that views share, and a weak handle that stops the key from being used again."""
    with private.without_functions():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # inside vmap or grad
            tensor = torch._C._functorch.get_unwrapped(tensor)
        key = private.storage_key(tensor)
        return None if key is None else (key, StorageWeakRef(tensor.untyped_storage()))


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = getattr(operator, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else map(str, range(len(args)))
    return {**dict(zip(names, args, strict=False)), **kwargs}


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
