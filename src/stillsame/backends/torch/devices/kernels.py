"""Which operands reach a kernel, and which of those CUDA takes from the CPU.

A tensor that is only read as a size, a number or a shape reaches none, and may be on any device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from stillsame.backends.torch import private
from stillsame.backends.torch.devices.tags import key_of, tensors_in

_READS_A_NUMBER = frozenset({"_local_scalar_dense", "item", "is_nonzero", "is_same_size"})
_CROSSES_DEVICES = frozenset({"copy_", "fill_", "_foreach_copy_"})
_INDEXING = frozenset({"index", "index_put", "index_put_", "_index_put_impl_"})
_CPU_ARGUMENTS = frozenset({"batch_sizes", "lengths", "tensor_indices_or_sections"})
_TAKES_NO_CPU_SCALAR = frozenset({"cat", "stack"})


class Use(NamedTuple):
    operator: str
    argument: str
    written: bool


def binds_to_device(uses: list[Use]) -> bool:
    """Whether an operand on the device makes this a computation on the device."""
    return any(use.operator not in _CROSSES_DEVICES for use in uses)


def may_stay_on_cpu(tensor: torch.Tensor, uses: list[Use]) -> bool:
    return all(
        use.operator in _CROSSES_DEVICES
        or use.argument in _CPU_ARGUMENTS
        or (use.operator in _INDEXING and use.argument == "indices")
        or (tensor.ndim == 0 and not use.written and use.operator not in _TAKES_NO_CPU_SCALAR)
        for use in uses
    )


class Kernels(private.OperatorMode):
    """Also notices operators that no torch function called, as in TorchScript or `from_numpy`."""

    def __init__(self, on_unannounced: Callable[[str, list[torch.Tensor]], None]) -> None:
        super().__init__()
        self._on_unannounced = on_unannounced
        self._uses: dict[int, list[Use]] | None = None
        self._announced = False

    @contextmanager
    def announced(self) -> Iterator[None]:
        before, self._announced = self._announced, True
        try:
            yield
        finally:
            self._announced = before

    @contextmanager
    def noting_uses(self) -> Iterator[dict[int, list[Use]]]:
        before, self._uses = self._uses, {}
        try:
            yield self._uses
        finally:
            self._uses = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, private.operator_name(func)
        computes = name not in _READS_A_NUMBER and not private.is_view(func)
        if self._uses is not None and computes:
            written = private.written_tensors(func, args, kwargs)
            for argument, value in private.named_arguments(func, args, kwargs).items():
                for tensor in tensors_in(value):
                    use = Use(name, argument, any(tensor is other for other in written))
                    self._uses.setdefault(key_of(tensor), []).append(use)
        with private.without_functions():
            result = func(*args, **kwargs)
            if not self._announced and (computes or name == "lift_fresh"):
                self._on_unannounced(name, tensors_in(result))
        return result
