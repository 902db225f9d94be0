"""The memory behind tensors, and the identity of generators."""

from __future__ import annotations

from typing import TypeVar

import torch

from stillsame.backends.torch.private.modes import probing
from stillsame.backends.torch.private.needs import Need, expect
from stillsame.backends.torch.private.shards import local

T = TypeVar("T", bound=torch.Tensor)


def storage_key(tensor: torch.Tensor) -> int | None:
    """Equal for tensors that share memory. None for one with no plain storage."""
    try:
        return int(local(tensor).untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError, ValueError):
        return None


def storage_pin(tensor: torch.Tensor) -> object:
    """While it is held, no other storage gets this one's key. The values are still freed."""
    return torch.multiprocessing.reductions.StorageWeakRef(local(tensor).untyped_storage())


def is_freed(tensor: torch.Tensor) -> bool:
    """Between calls, FSDP keeps its gathered weights as tensors with no memory. Reading one crashes."""
    tensor = local(tensor)
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and bool(storage_key(tensor)) and tensor.numel() > 0 and not tensor.untyped_storage().size()


def as_subclass(kind: type[T], data: torch.Tensor, requires_grad: bool) -> T:
    """A leaf on the same memory, made without the class's own constructor."""
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def as_parameter_like(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    return as_subclass(type(original), data, original.requires_grad)


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def generator_key(generator: torch.Generator) -> int:
    """Equal for one generator: the dispatcher wraps it in a new object each time."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def _probe() -> None:
    with probing() as tensor:
        view, other = tensor[1:], tensor.clone()
        expect(storage_key(view) == storage_key(tensor) != storage_key(other), "UntypedStorage._cdata")
        storage_pin(tensor)
        expect(base_of(view) is tensor, "Tensor._base")
        made = as_subclass(torch.nn.Parameter, tensor, True)
        expect(type(made) is torch.nn.Parameter and made.requires_grad, "Tensor._make_subclass")
    own = torch.Generator()
    expect(generator_key(own) == generator_key(own) != generator_key(torch.Generator()), "Generator._cdata")


TENSORS = Need("keeping track of tensors", _probe)
