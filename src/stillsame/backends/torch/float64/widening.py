"""Runs a model at a wider precision, operator by operator, with no copy of its weights.

`model.double()` would not do: much model code casts to float32 inside.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from stillsame.backends.torch import private, shards
from stillsame.backends.torch.arrays import dtype_name, is_inexact
from stillsame.backends.torch.float64 import products
from stillsame.backends.torch.float64.choices import Choices
from stillsame.backends.torch.float64.constants import FLOAT32_UNIT, Constants
from stillsame.errors import raise_if_out_of_resources

# These only move values, so widening their result spares a wide copy of a whole table.
_LOOKUPS = frozenset({"embedding", "index", "index_select", "gather"})
_DTYPE_QUESTIONS = frozenset({"promote_types", "can_cast"})
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_KERNEL_ROUNDINGS = 4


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


class Widening(private.OperatorMode):
    """Lifts every operand and dtype argument that is narrower than `target`."""

    def __init__(
        self, own: torch.dtype, target: torch.dtype, constants: Constants | None, choices: Choices
    ) -> None:
        super().__init__()
        self.own, self.target, self.constants = own, target, constants
        self.narrow_casts: set[str] = set()
        self.choices = choices
        self.partly_native = self.quantised = False
        self.native_dtype = own
        """What the running function would return natively. Random values are drawn in it."""
        # By storage, for each tensor made in this run: whether it could have been made in advance.
        self._foldable: dict[int | None, bool] = {}
        self._pins: list[object] = []

    def wide(self, dtype: torch.dtype) -> torch.dtype:
        if not is_inexact(dtype) or dtype.to_real().itemsize >= self.target.itemsize:
            return dtype
        return self.target.to_complex() if dtype.is_complex else self.target

    def lifted(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not is_inexact(value.dtype):
            return value
        wide = self.wide(value.dtype)
        if wide == value.dtype and (self.constants is None or private.storage_key(value) in self._foldable):
            return value
        result, perturbed = (
            self.constants.tensor(value.to(wide)) if self.constants else (value.to(wide), False)
        )
        if result is not value:
            self.made(result, foldable=perturbed)
        return result

    def made(self, value: Any, *, foldable: bool = False) -> None:
        for tensor in inexact_tensors(value):
            if (key := private.storage_key(tensor)) is not None and key not in self._foldable:
                self._pins.append(private.storage_pin(tensor))
            self._foldable[key] = foldable

    def was_made(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype == self.target and private.storage_key(tensor) in self._foldable

    def note_cast(self, dtype: torch.dtype) -> None:
        if dtype.is_floating_point and dtype.itemsize < self.own.itemsize:
            self.narrow_casts.add(dtype_name(dtype))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_functions():
            run = partial(self._run, func, kwargs=kwargs or {})
            return self.choices.run(private.operator_name(func), run, args, self.made)

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = private.operator_name(func)
        if private.is_view(func) or name in _DTYPE_QUESTIONS:
            return func(*args, **kwargs)
        operands = inexact_tensors((args, kwargs))
        if shards.is_collective(func):  # it fills its operands later, so copies of them would not do
            self.partly_native |= "reduce" in name and any(self.wide(t.dtype) != t.dtype for t in operands)
            self.made(result := func(*args, **kwargs))
            return result
        eight_bit = (
            isinstance(arg, torch.Tensor) and (arg.is_quantized or arg.dtype == torch.int8) and arg.ndim > 1
            for arg in args
        )
        self.quantised |= "quantiz" in str(getattr(func, "namespace", "")) + name or any(eight_bit)
        if name in _LOOKUPS and operands and self.wide(operands[0].dtype) != operands[0].dtype:
            return self.lifted(func(*args, **kwargs))
        written = private.written_tensors(func, args, kwargs)
        if _only_draws(func, name, operands):
            return self._at(self.native_dtype, func, args, kwargs, written)
        try:
            return self._widened(func, args, kwargs, written)
        except (RuntimeError, TypeError) as error:
            raise_if_out_of_resources(error)
            if self.target != torch.float64:
                raise
        # No float64 kernel: float32 must do, and its result counts as a constant with that rounding.
        result = self._at(torch.float32, func, args, kwargs, written)
        if self.constants is None or written:
            self.partly_native = True
            return result
        result = each(self._from_float32_kernel, result)
        self.made(result)
        return result

    def _from_float32_kernel(self, value: Any) -> Any:
        if self.constants is None or not inexact_tensors(value):
            return value
        return self.constants.result(value, _KERNEL_ROUNDINGS * FLOAT32_UNIT)[0]

    def _widened(self, func: Any, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
        matrix = None
        if self.constants and func in _PRODUCTS and not kwargs and _has_large_weight(args):
            with private.without_modes():
                weight = products.LargeWeight(matrix := args[-1], self.constants)
            self.made(matrix, foldable=weight.perturbed)
            func = partial(products.product, weight)

        def change(value: Any) -> Any:
            if value is matrix:
                return value
            if isinstance(value, torch.dtype):
                self.note_cast(value)
                return self.wide(value)
            if type(value) is float and self.constants:
                return self.constants.scalar(value)
            if any(value is tensor for tensor in written):
                self.partly_native |= self.wide(value.dtype) != value.dtype
                return value.to(self.wide(value.dtype))
            return self.lifted(value)

        result, operands = _call_changed(change, func, args, kwargs, written)
        if not written:
            # What comes of perturbed constants and whole numbers alone may be a table on the other side.
            foldable = all(self._foldable.get(private.storage_key(tensor)) for tensor in operands)
            if self.constants and isinstance(result, torch.Tensor) and is_inexact(result.dtype):
                result = self.constants.computed(result, foldable=foldable)
            self.made(result, foldable=foldable)
        elif not all(self._foldable.get(private.storage_key(tensor)) for tensor in operands):
            self.made([tensor for tensor in written if private.storage_key(tensor) in self._foldable])
        return result

    def _at(self, dtype: torch.dtype, func: Any, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
        def change(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                return value.to(dtype)
            return dtype if isinstance(value, torch.dtype) and value.is_floating_point else value

        if not inexact_tensors(args) and "dtype" not in kwargs and private.takes_dtype(func):
            kwargs = {**kwargs, "dtype": dtype}
        result = _call_changed(change, func, args, kwargs, written)[0]
        if not written:
            result = each(lambda v: v.to(self.wide(v.dtype)) if isinstance(v, torch.Tensor) else v, result)
            self.made(result)
        return result


def _has_large_weight(args: tuple[Any, ...]) -> bool:
    *others, weight = args
    plain = all(type(other) in (torch.Tensor, torch.nn.Parameter) and other is not weight for other in others)
    return plain and products.takes_large_weight(others[-1], weight)


def _only_draws(func: Any, name: str, operands: list[torch.Tensor]) -> bool:
    """One seed gives other numbers in another dtype. Fused layers that may also draw are not meant."""
    return (
        torch.Tag.nondeterministic_seeded in private.tags(func)
        and len(operands) <= 1
        and ("dropout" not in name and "rrelu" not in name)
    )


def _call_changed(
    change: Callable[[Any], Any], func: Any, args: Any, kwargs: Any, written: list[torch.Tensor]
) -> tuple[Any, list[torch.Tensor]]:
    """Call with changed operands; what the operator wrote still lands in the caller's tensors."""
    stand_ins = {id(tensor): change(tensor) for tensor in written}
    args, kwargs = each(lambda v: stand_ins[id(v)] if id(v) in stand_ins else change(v), (args, kwargs))
    result = func(*args, **kwargs)
    originals = {id(stand_ins[id(tensor)]): tensor for tensor in written}
    for tensor in written:
        if (stand_in := stand_ins[id(tensor)]) is not tensor:
            (tensor if tensor.shape == stand_in.shape else tensor.resize_(stand_in.shape)).copy_(stand_in)
    if written:
        result = each(lambda value: originals.get(id(value), value), result)
    return result, inexact_tensors((args, kwargs))
