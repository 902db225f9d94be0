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
from stillsame.backends.torch.float64.islands import Islands, is_extension
from stillsame.backends.torch.float64.tensors import WideTensors, each, inexact_tensors, is_wrapper
from stillsame.errors import raise_if_out_of_resources

# These only move values, so widening their result spares a wide copy of a whole table.
_LOOKUPS = frozenset({"embedding", "index", "index_select", "gather"})
_DTYPE_QUESTIONS = frozenset({"promote_types", "can_cast"})
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class Widening(private.OperatorMode):
    """Lifts every operand and dtype argument that is narrower than `target`."""

    def __init__(self, tensors: WideTensors, islands: Islands, choices: Choices) -> None:
        super().__init__()
        self._tensors, self._islands, self._constants = tensors, islands, tensors.constants
        self.narrow_casts: set[str] = set()
        self.choices = choices
        self.partly_native = self.quantised = False
        self.native_dtype = tensors.own
        """What the running function would return natively. Random values are drawn in it."""

    def note_cast(self, dtype: torch.dtype) -> None:
        if dtype.is_floating_point and dtype.itemsize < self._tensors.own.itemsize:
            self.narrow_casts.add(dtype_name(dtype))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_functions():
            if self._islands.inside:
                return func(*args, **(kwargs or {}))
            if types and any(map(is_wrapper, inexact_tensors((args, kwargs)))):
                return NotImplemented  # the subclass takes it apart, and the parts come here
            run = partial(self._run, func, kwargs=kwargs or {})
            return self.choices.run(private.operator_name(func), run, args, self._tensors.made)

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = private.operator_name(func)
        if private.is_view(func) or name in _DTYPE_QUESTIONS:
            return func(*args, **kwargs)
        operands = inexact_tensors((args, kwargs))
        if shards.is_collective(func):  # it fills its operands later, so copies of them would not do
            self.partly_native |= "reduce" in name and any(
                self._tensors.wide(t.dtype) != t.dtype for t in operands
            )
            self._tensors.made(result := func(*args, **kwargs))
            return result
        eight_bit = (
            isinstance(arg, torch.Tensor) and (arg.is_quantized or arg.dtype == torch.int8) and arg.ndim > 1
            for arg in args
        )
        self.quantised |= "quantiz" in str(getattr(func, "namespace", "")) + name or any(eight_bit)
        if name in _LOOKUPS and operands and self._tensors.wide(operands[0].dtype) != operands[0].dtype:
            return self._tensors.lifted(func(*args, **kwargs))
        written = private.written_tensors(func, args, kwargs)
        if name == "_to_copy" and self._only_moves(args[0], kwargs):
            return func(*args, **kwargs)
        if is_extension(func):
            packed = (
                isinstance(arg, torch.Tensor) and arg.dtype == torch.uint8 and arg.ndim > 1 for arg in args
            )
            self.quantised |= bool(operands) and any(packed)
            return self._island(func, args, kwargs, written)
        if _only_draws(func, name, operands):
            return self._at(self.native_dtype, func, args, kwargs, written)
        if name == "native_dropout" and args[2] is not False and args[1] < 1:
            # A fused kernel draws another mask for elements of another size.
            mask = func(args[0].to(self._tensors.native_dtype(args[0])), *args[1:])[1]
            kept = self._widened(torch.mul, (args[0], mask), {}, [])
            return self._widened(torch.div, (kept, 1 - args[1]), {}, []), mask
        if name == "new_empty" and 0 in args[1]:
            return func(*args, **kwargs)  # it may be about to be set to that tensor's memory
        # Where there is no float64 kernel, there may be one for float32, or only one for the model's dtypes.
        attempts = [partial(self._widened, func, args, kwargs, written)]
        if self._tensors.target == torch.float64 and all(self._is_over_8_bits(t) for t in operands):
            attempts.append(partial(self._island, func, args, kwargs, written, torch.float32))
        for attempt in attempts:
            try:
                return attempt()
            except (RuntimeError, TypeError, ValueError) as error:
                raise_if_out_of_resources(error)
        return self._island(func, args, kwargs, written)

    def _only_moves(self, tensor: torch.Tensor, kwargs: dict[str, Any]) -> bool:
        """A weight on its way to another device, as when it is offloaded. It is widened where it is used."""
        moves = kwargs.get("device") not in (None, tensor.device) or tensor.is_meta
        narrow = self._tensors.wide(tensor.dtype) != tensor.dtype and not self._tensors.is_from_kernel(tensor)
        return moves and narrow and kwargs.get("dtype") in (None, tensor.dtype)

    def _is_over_8_bits(self, tensor: torch.Tensor) -> bool:
        return self._tensors.native_dtype(tensor).itemsize > 1

    def _island(
        self, func: Any, args: Any, kwargs: Any, written: list[torch.Tensor], dtype: torch.dtype | None = None
    ) -> Any:
        self.partly_native |= any(self._tensors.wide(t.dtype) != t.dtype for t in written)
        name = f"{getattr(func, 'namespace', 'aten')}::{private.operator_name(func)}"
        return self._islands.call(name, func, args, kwargs, written, dtype)

    def _widened(self, func: Any, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
        matrix = None
        if self._constants and func in _PRODUCTS and not kwargs and _has_large_weight(args):
            with private.without_modes():
                weight = products.LargeWeight(matrix := args[-1], self._constants)
            self._tensors.made(matrix, foldable=weight.perturbed)
            func = partial(products.product, weight)

        def change(value: Any) -> Any:
            if value is matrix:
                return value
            if isinstance(value, torch.dtype):
                self.note_cast(value)
                return self._tensors.wide(value)
            if type(value) is float and self._constants:
                return self._constants.scalar(value)
            if any(value is tensor for tensor in written):
                self.partly_native |= self._tensors.wide(value.dtype) != value.dtype
                return value.to(self._tensors.wide(value.dtype))
            return self._tensors.lifted(value)

        result, operands = _call_changed(change, func, args, kwargs, written)
        if not written:
            # What comes of perturbed constants and whole numbers alone may be a table on the other side.
            foldable = all(self._tensors.foldable.get(private.storage_key(tensor)) for tensor in operands)
            if self._constants and isinstance(result, torch.Tensor) and is_inexact(result.dtype):
                result = self._constants.computed(result, foldable=foldable)
            self._tensors.made(result, foldable=foldable)
        elif not all(self._tensors.foldable.get(private.storage_key(tensor)) for tensor in operands):
            self._tensors.made(
                [tensor for tensor in written if private.storage_key(tensor) in self._tensors.foldable]
            )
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
            result = each(
                lambda v: v.to(self._tensors.wide(v.dtype)) if isinstance(v, torch.Tensor) else v, result
            )
            self._tensors.made(result)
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
