"""A run at another precision, which the model's Python code cannot tell from a native one."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stillsame.backends.torch import private, shards
from stillsame.backends.torch.float64 import products
from stillsame.backends.torch.float64.choices import Choices
from stillsame.backends.torch.float64.constants import Constants
from stillsame.backends.torch.float64.widening import Widening, each, inexact_tensors
from stillsame.core.run import Arithmetic
from stillsame.core.runner import Plan

_NAMED_CASTS = {
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
_ESCAPES = frozenset({"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage"})
_WEIGHT_AT = {"linear": 1, "matmul": 1, "__matmul__": 1, "mm": 1, "addmm": 2}
_IN_PLACE = frozenset(
    {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}
)


class Precision(TorchFunctionMode):
    """Answers `.dtype` as a native run would, so that branches and `finfo` constants stay the same.

    It also lifts mixed operands itself: convolutions and others check dtypes before the dispatcher.
    """

    def __init__(self, plan: Plan, own: torch.dtype) -> None:
        super().__init__()
        in_float64 = plan.precision == "float64"
        self._constants = Constants(plan.round_to, plan.perturbation) if in_float64 else None
        self._operators = Widening(own, torch.float64 if in_float64 else own, self._constants, Choices(plan))
        self._native = WeakIdKeyDictionary()
        self._default = torch.get_default_dtype()

    @contextmanager
    def active(self) -> Iterator[None]:
        with warnings.catch_warnings(), self._operators, self:
            warnings.simplefilter("ignore")  # they would be about our run, not the user's
            torch.set_default_dtype(self._operators.wide(self._default))
            try:
                yield
            finally:
                torch.set_default_dtype(self._default)

    def lifted(self, tensor: Any) -> Any:
        lifted = self._operators.lifted(tensor)
        if lifted is not tensor:
            self._native[lifted] = tensor.dtype
        return lifted

    def lifted_input(self, tensor: torch.Tensor) -> torch.Tensor:
        lifted: torch.Tensor = self.lifted(tensor)
        self._operators.made(lifted)
        return lifted

    def note_replacement(self, new: torch.Tensor, old: torch.Tensor) -> None:
        """To the model's code, it must have the dtype that the other had."""
        if new.is_floating_point():
            self._native[new] = self._native_dtype(old)
            self._operators.made(new)

    def widen_in_place(self, modules: Iterable[nn.Module]) -> None:
        """Autograd casts each gradient to its tensor's dtype. The snapshot around the run undoes this."""
        held = (t for m in modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False)))
        for tensor in {id(tensor): tensor for tensor in held if not shards.is_sharded(tensor)}.values():
            if (wide := self._operators.lifted(data := tensor.data)) is not data:
                self._native[tensor], tensor.data = data.dtype, wide

    def widen_shards(self, modules: Iterable[nn.Module]) -> None:
        """Likewise for DTensors. Their `.data` cannot be set, so each parameter is replaced."""
        wide: dict[torch.Tensor, nn.Parameter] = {}
        for module in modules:
            for name, tensor in private.registered(module)[0].items():
                if shards.is_sharded(tensor):
                    if tensor not in wide:
                        wide[tensor] = nn.Parameter(
                            self._operators.lifted(tensor.detach()), tensor.requires_grad
                        )
                        self._native[wide[tensor]] = tensor.dtype
                    setattr(module, name, wide[tensor])

    def arithmetic(self) -> Arithmetic:
        operators, used = self._operators, self._constants.used if self._constants else ()
        return Arithmetic(
            frozenset(used),
            frozenset(operators.narrow_casts),
            tuple(operators.choices.fingerprints),
            operators.partly_native,
            operators.quantised,
            tuple(operators.choices.kept),
            operators.choices.margin,
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__" and getattr(func.__self__, "__name__", "") == "dtype":
            # torch.distributed lays out its tensors and buffers by the dtype, so it gets the truth.
            asker = sys._getframe(1).f_globals.get("__name__", "")
            return func(*args) if asker.startswith("torch.distributed.") else self._native_dtype(args[0])
        operands = inexact_tensors((args, kwargs))
        native = self._operators.native_dtype = self._result_dtype(name, operands, args, kwargs)
        if (
            operands
            and not operands[0].is_meta
            and torch.is_autocast_enabled(device := operands[0].device.type)
        ):
            self._operators.note_cast(torch.get_autocast_dtype(device))
        if name in _ESCAPES and operands:
            self._narrow(operands[0], reads_values=name not in ("data_ptr", "untyped_storage"))
        if name == "view" and operands and any(isinstance(arg, torch.dtype) for arg in args):
            with private.without_modes():  # it reads the bits, so it needs the native ones
                self._operators.partly_native = True
                args = (args[0].to(self._native_dtype(args[0])), *args[1:])
        elif name == "rms_norm" and operands and (args[3] if len(args) > 3 else kwargs.get("eps")) is None:
            eps = torch.finfo(torch.promote_types(native, torch.float32)).eps  # its default follows the dtype
            args, kwargs = args[:3], {**kwargs, "eps": eps}
        if len({tensor.dtype for tensor in operands}) > 1:
            args, kwargs = self._lifted_arguments(name, args, kwargs)
        result = func(*args, **kwargs)
        for tensor in inexact_tensors(result):
            if not any(tensor is operand for operand in operands) and tensor.is_floating_point():
                self._native[tensor] = native
        return result

    def _narrow(self, tensor: torch.Tensor, *, reads_values: bool) -> None:
        """Native code trusts the dtype that it was told. In place, so that what it writes is seen."""
        native = self._native_dtype(tensor)
        with private.without_modes():
            self._operators.partly_native |= reads_values or tensor.dtype != native
            if tensor.dtype != native:
                tensor.data = tensor.detach().to(native)

    def _lifted_arguments(self, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        writes_first = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        kept = [*inexact_tensors(args[:1] if writes_first else ()), *inexact_tensors(kwargs.get("out"))]
        with private.without_modes():
            kept += self._weight_to_leave(name, args)
            args, kwargs = each(lambda v: v if any(v is k for k in kept) else self.lifted(v), (args, kwargs))
        return args, kwargs

    def _weight_to_leave(self, name: str, args: Any) -> list[torch.Tensor]:
        """A large one is widened in blocks, if the dispatcher will see a product of two matrices."""
        if self._constants is None or torch.is_grad_enabled() or len(args) <= _WEIGHT_AT.get(name, len(args)):
            return []
        x, weight = args[_WEIGHT_AT[name] - 1 : _WEIGHT_AT[name] + 1]
        left = products.takes_large_weight(x, weight) and (x.ndim == 2 or (x.ndim > 2 and x.is_contiguous()))
        return [weight] if left else []

    def _native_dtype(self, tensor: torch.Tensor) -> torch.dtype:
        unknown = self._operators.own if self._operators.was_made(tensor) else tensor.dtype
        return self._native.get(tensor, unknown) if tensor.is_floating_point() else tensor.dtype

    def _result_dtype(self, name: str, operands: list[torch.Tensor], args: Any, kwargs: Any) -> torch.dtype:
        asked = [v for v in (*args, *kwargs.values()) if isinstance(v, torch.dtype) and v.is_floating_point]
        if asked or name in _NAMED_CASTS:
            return asked[0] if asked else _NAMED_CASTS[name]
        floats = [tensor for tensor in operands if tensor.is_floating_point()]
        if name in ("to", "type_as"):
            floats = floats[-1:]
        floats = [tensor for tensor in floats if tensor.ndim] or floats
        dtypes = [dtype for dtype in map(self._native_dtype, floats) if dtype.itemsize > 1]
        return reduce(torch.promote_types, dtypes) if dtypes else self._default
