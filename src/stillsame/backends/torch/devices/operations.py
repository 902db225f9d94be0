"""What an operation asks of devices: which one it names, and which operands CUDA takes from the CPU.

A tensor that is only read as a size, a number or a shape reaches no kernel, and may be on any device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch

from stillsame.backends.torch import private
from stillsame.backends.torch.devices.tags import key_of, tensors_in

DEVICE = torch.device("cuda", 0)
# Under this name a model passes over its CUDA-only branches, which cannot run here.
PLAIN_DEVICE = torch.device("mps", 0)

Target = Literal["device", "cpu"] | torch.Tensor | None
"""A tensor stands for the device that it is on."""


class DeviceRequest(NamedTuple):
    target: Target
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def request_of(name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DeviceRequest:
    if name == "cuda":
        return DeviceRequest("device", torch.Tensor.cpu, args[:1], {})
    if name == "cpu":
        return DeviceRequest("cpu", func, args, kwargs)
    if target := _named(kwargs.get("device")):
        return DeviceRequest(target, func, args, {**kwargs, "device": "cpu"})
    if name in ("to", "type_as", "type"):
        first = next(iter((*args[1:], *kwargs.values())), None)
        if isinstance(first, torch.Tensor):
            return DeviceRequest(first, func, args, kwargs)
        if name == "type" and (legacy := _legacy_type(first)):
            target = "device" if ".cuda." in legacy else "cpu"
            return DeviceRequest(target, func, (args[0], legacy.replace(".cuda.", ".")), {})
        if name == "to" and len(args) > 1 and (target := _named(first)):
            return DeviceRequest(target, func, (args[0], "cpu", *args[2:]), kwargs)
    follows_self = (name == "new" or name.startswith("new_")) and kwargs.get("device") is None
    return DeviceRequest(args[0] if follows_self else None, func, args, kwargs)


def _named(device: object) -> Literal["device", "cpu"] | None:
    if type(device) is int:
        return "device"
    kind = torch.device(device).type if isinstance(device, str | torch.device) else None
    return "device" if kind in (DEVICE.type, PLAIN_DEVICE.type) else "cpu" if kind == "cpu" else None


def _legacy_type(kind: object) -> str | None:
    """`torch.LongTensor` names the CPU as well as a dtype."""
    if isinstance(kind, type) and kind is not torch.Tensor:
        return f"{kind.__module__}.{kind.__name__}"
    return kind if isinstance(kind, str) else None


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
