"""Tensors that have a shape and no values."""

from __future__ import annotations

from typing import Any

import torch

from stillsame.backends.torch.private.modes import probing
from stillsame.backends.torch.private.needs import Need, expect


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
