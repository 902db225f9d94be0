"""The tensors of a widened run: which ones it made, and the dtype that each has in a native run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from stillsame.backends.torch import private
from stillsame.backends.torch.arrays import is_inexact
from stillsame.backends.torch.float64.constants import Constants
from stillsame.backends.torch.state.reachable import inner_tensors


def each(change: Callable[[Any], Any], value: Any) -> Any:
    """Operands are flat but for lists; this runs for every operator, so it is kept small."""
    if type(value) in (list, tuple):
        return type(value)(each(change, item) for item in value)
    if type(value) is dict:
        return {key: each(change, item) for key, item in value.items()}
    return change(value)


def inexact_tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value] if is_inexact(value.dtype) else []
    items = value.values() if type(value) is dict else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in inexact_tensors(item)]


def is_wrapper(tensor: torch.Tensor) -> bool:
    """A subclass that computes with other tensors, as a quantised weight does. Those are what is widened."""
    return inner_tensors(tensor)[0] is not tensor and not tensor.is_nested and private.local(tensor) is tensor


class WideTensors:
    def __init__(self, own: torch.dtype, target: torch.dtype, constants: Constants | None) -> None:
        self.own, self.target, self.constants = own, target, constants
        self.native = WeakIdKeyDictionary()
        # By storage, for each tensor made in this run: whether it could have been made in advance.
        self.foldable: dict[int | None, bool] = {}
        self._from_kernels: set[int | None] = set()
        self._pins: list[object] = []

    def wide(self, dtype: torch.dtype) -> torch.dtype:
        if not is_inexact(dtype) or dtype.to_real().itemsize >= self.target.itemsize:
            return dtype
        return self.target.to_complex() if dtype.is_complex else self.target

    def lifted(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not is_inexact(value.dtype) or is_wrapper(value):
            return value
        wide = self.wide(value.dtype)
        if wide == value.dtype and (self.constants is None or private.storage_key(value) in self.foldable):
            return value
        if self.is_from_kernel(value):
            return self.lifted_result(value)
        result, perturbed = (
            self.constants.tensor(value.to(wide)) if self.constants else (value.to(wide), False)
        )
        if result is not value:
            self.made(result, foldable=perturbed)
            self.native[result] = value.dtype
        return result

    def lifted_result(self, value: Any) -> Any:
        """Of a kernel that ran natively, so it carries that kernel's rounding."""
        if not inexact_tensors(value) or is_wrapper(value):
            return value
        result = value.to(self.wide(value.dtype))
        if self.constants and result is not value:
            result = self.constants.kernel_result(result, value.dtype)
        self.made(result)
        self.native[result] = value.dtype
        return result

    def made(self, value: Any, *, foldable: bool = False) -> None:
        for tensor in inexact_tensors(value):
            if (key := private.storage_key(tensor)) is not None and key not in self.foldable:
                self._pins.append(private.storage_pin(tensor))
            self.foldable[key] = foldable

    def was_made(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype.to_real() == self.target and private.storage_key(tensor) in self.foldable

    def given_to_kernel(self, tensor: torch.Tensor) -> None:
        self._from_kernels.add(private.storage_key(tensor))
        self._pins.append(private.storage_pin(tensor))

    def is_from_kernel(self, tensor: torch.Tensor) -> bool:
        """Native code had its address, and may have written it."""
        return bool(self._from_kernels) and private.storage_key(tensor) in self._from_kernels

    def native_dtype(self, tensor: torch.Tensor) -> torch.dtype:
        unknown = self.own if self.was_made(tensor) else tensor.dtype
        return self.native.get(tensor, unknown) if tensor.is_floating_point() else tensor.dtype

    def sharing_memory_with(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        key = private.storage_key(tensor)
        known = {id(other): other for other in (tensor, *self.native) if other.dtype == tensor.dtype}
        return [other for other in known.values() if private.storage_key(other) == key]
