"""The memory behind tensors, sharded ones and those with no values, and the identity of generators."""

from __future__ import annotations

import sys
from typing import Any, TypeVar

import torch

from stillsame.backends.torch.private.needs import Need, expect
from stillsame.backends.torch.private.operators import probing

_COLLECTIVES = frozenset({"c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"})

T = TypeVar("T", bound=torch.Tensor)


def is_sharded(value: object) -> bool:
    """Nothing here imports DTensors: they count once the user has."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_collective(operator: Any) -> bool:
    return getattr(operator, "namespace", None) in _COLLECTIVES


def local(tensor: Any) -> torch.Tensor:
    """The plain tensor that this rank holds, sharing its memory."""
    if type(tensor) is not torch.Tensor:
        tensor = tensor._local_tensor if is_sharded(tensor) else tensor
        collectives = sys.modules.get("torch.distributed._functional_collectives")
        pending: bool = isinstance(tensor, getattr(collectives, "AsyncCollectiveTensor", ()))
        if pending:
            tensor = tensor.trigger_wait()
    plain: torch.Tensor = tensor
    return plain


def pieces(whole: torch.Tensor, placement: Any, ranks: int) -> list[torch.Tensor]:
    split: list[torch.Tensor] = placement._split_tensor(whole, ranks, with_padding=False)[0]
    return split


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


class Valueless(torch.Tensor):
    """Says that it is on the CPU. A subclass carries out its operators, in `__torch_dispatch__`."""

    __torch_function__ = getattr(torch._C, "_disabled_torch_function_impl", None)  # type: ignore[assignment]

    @classmethod
    def like(cls, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        made: torch.Tensor = torch.Tensor._make_wrapper_subclass(
            cls, tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype, device=torch.device("cpu")
        )
        # An extension that writes to its memory then raises, where it would crash the process.
        torch._C._set_throw_on_mutable_data_ptr(made)
        return made


def _probe_valueless() -> None:
    class Probe(Valueless):
        @classmethod
        def __torch_dispatch__(cls, *_: Any) -> Any:
            return NotImplemented

    expect(Probe.__torch_function__ is torch._C._disabled_torch_function_impl, "__torch_function__")
    with probing() as tensor:
        expect(Probe.like(tensor).shape == tensor.shape, "Tensor._make_wrapper_subclass")


def is_fake(value: object) -> bool:
    """One of those that torch's tracers make."""
    return isinstance(value, torch.Tensor) and bool(torch._subclasses.fake_tensor.is_fake(value))


def _probe_fakes() -> None:
    with probing() as tensor:
        fake = torch._subclasses.fake_tensor.FakeTensorMode().from_tensor(tensor)
        expect(is_fake(fake) and not is_fake(tensor), "is_fake")


VALUELESS = Need("running on shapes alone", _probe_valueless)
FAKES = Need("finding what an exporter leaves behind", _probe_fakes)
