"""A run at another precision, which the model's Python code cannot tell from a native one."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stillsame.backends.torch import private, shards
from stillsame.backends.torch.float64 import products
from stillsame.backends.torch.float64.choices import Choices
from stillsame.backends.torch.float64.constants import Constants
from stillsame.backends.torch.float64.islands import Islands, is_extension
from stillsame.backends.torch.float64.narrow_products import PRODUCTS, autocast_dtype, float32_arithmetic
from stillsame.backends.torch.float64.tensors import WideTensors, each, inexact_tensors, is_wrapper
from stillsame.backends.torch.float64.widening import Widening
from stillsame.backends.torch.run.recorder import Recorder
from stillsame.core.run import Arithmetic
from stillsame.core.runner import Plan
from stillsame.errors import raise_if_out_of_resources

_NAMED_CASTS = {
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
_GIVES_VALUES = frozenset({"numpy", "__array__", "__dlpack__"})
_GIVES_ADDRESS = frozenset(
    {"data_ptr", "const_data_ptr", "untyped_storage", "storage", "__cuda_array_interface__"}
)
_SIZES = frozenset({"element_size", "itemsize", "nbytes"})
_ATTENTION = "scaled_dot_product_attention"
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
        self._tensors = WideTensors(own, torch.float64 if in_float64 else own, self._constants)
        self._islands = Islands(self._tensors)
        self._operators = Widening(self._tensors, self._islands, Choices(plan))
        self._native = self._tensors.native
        self._products: dict[tuple[str, torch.device], str | None] = {}
        self._default = torch.get_default_dtype()

    @contextmanager
    def active(self) -> Iterator[None]:
        exact_products = private.without_tf32() if self._constants is None else nullcontext()
        with warnings.catch_warnings(), exact_products, self._operators, self:
            warnings.simplefilter("ignore")  # they would be about our run, not the user's
            torch.set_default_dtype(self._tensors.wide(self._default))
            try:
                yield
            finally:
                torch.set_default_dtype(self._default)

    def lifted(self, tensor: Any) -> Any:
        return self._tensors.lifted(tensor)

    def follow(self, recorder: Recorder) -> None:
        self._islands.where = lambda: recorder.running.key.path
        recorder.note_replacement, recorder.widened = self._note_replacement, self._islands.widened

    def run_natively(self, modules: dict[str, nn.Module], kinds: Collection[type]) -> None:
        """The own code of these classes. It may round many times, so the model's own rounding is allowed."""
        self._islands.isolate(modules, kinds)
        self._operators.partly_native = True

    def lifted_input(self, tensor: torch.Tensor) -> torch.Tensor:
        lifted: torch.Tensor = self.lifted(tensor)
        self._tensors.made(lifted)
        return lifted

    def _note_replacement(self, new: torch.Tensor, old: torch.Tensor) -> None:
        """To the model's code, it must have the dtype that the other had."""
        if new.is_floating_point():
            self._native[new] = self._native_dtype(old)
            self._tensors.made(new)

    def widen_in_place(self, modules: Iterable[nn.Module]) -> None:
        """Autograd casts each gradient to its tensor's dtype. The snapshot around the run undoes this."""
        held = (t for m in modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False)))
        for tensor in {id(tensor): tensor for tensor in held if not shards.is_sharded(tensor)}.values():
            if (wide := self._tensors.lifted(data := tensor.data)) is not data:
                self._native[tensor], tensor.data = data.dtype, wide

    def widen_shards(self, modules: Iterable[nn.Module]) -> None:
        """Likewise for DTensors. Their `.data` cannot be set, so each parameter is replaced."""
        wide: dict[torch.Tensor, nn.Parameter] = {}
        for module in modules:
            for name, tensor in private.registered(module)[0].items():
                if shards.is_sharded(tensor):
                    if tensor not in wide:
                        wide[tensor] = nn.Parameter(
                            self._tensors.lifted(tensor.detach()), tensor.requires_grad
                        )
                        self._native[wide[tensor]] = tensor.dtype
                    setattr(module, name, wide[tensor])

    def arithmetic(self) -> Arithmetic:
        operators, used = self._operators, self._constants.used if self._constants else ()
        return Arithmetic(
            frozenset(used),
            frozenset(operators.narrow_casts).union(filter(None, self._products.values())),
            tuple(operators.choices.fingerprints),
            operators.partly_native,
            operators.quantised or self._islands.quantised,
            tuple(operators.choices.kept),
            operators.choices.margin,
            frozenset(self._islands.found),
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if self._islands.inside:
            return func(*args, **kwargs)
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name == "dtype" or name in _SIZES:
            # torch.distributed lays out its tensors and buffers by the dtype, so it gets the truth.
            if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed."):
                return func(*args)
            native = self._native_dtype(args[0])
            return native if name == "dtype" else func(*args) * native.itemsize // args[0].dtype.itemsize
        operands = inexact_tensors((args, kwargs))
        native = self._result_dtype(name, operands, args, kwargs)
        if operands:
            native = self._with_narrow_arithmetic(name, operands[0], native)
            if name in _GIVES_VALUES or name in _GIVES_ADDRESS:
                self._islands.hand_over(operands[0], "native code" if name in _GIVES_ADDRESS else "NumPy")
                self._operators.partly_native |= name in _GIVES_VALUES
        self._operators.native_dtype = native
        if name == "view" and operands and any(isinstance(arg, torch.dtype) for arg in args):
            with private.without_modes():  # it reads the bits, so it needs the native ones
                self._operators.partly_native = True
                args = (args[0].to(self._native_dtype(args[0])), *args[1:])
        elif name == "rms_norm" and operands and (args[3] if len(args) > 3 else kwargs.get("eps")) is None:
            eps = torch.finfo(torch.promote_types(native, torch.float32)).eps  # its default follows the dtype
            args, kwargs = args[:3], {**kwargs, "eps": eps}
        result = self._called(func, name, types, operands, args, kwargs)
        casts = name in ("to", "type_as", "double") and operands and result is operands[0]
        if casts and result.dtype == self._tensors.target and self._native_dtype(result) != native:
            result = result.clone()  # natively the dtypes differ, so this is a copy
        for tensor in inexact_tensors(result):
            if not any(tensor is operand for operand in operands) and tensor.is_floating_point():
                self._native.setdefault(tensor, native)
        return result

    def _called(
        self, func: Any, name: str, types: Any, operands: list[torch.Tensor], args: Any, kwargs: Any
    ) -> Any:
        wrappers = [tensor for tensor in operands if is_wrapper(tensor)]
        if name == _ATTENTION and _drops_out(args, kwargs) and not operands[0].is_cpu:
            return self._islands.call(name, func, args, kwargs)  # each fused kernel draws in its own way
        try:
            if wrappers and len(wrappers) < len(operands) and type(wrappers[0]) in types:
                with self:  # its own code is the model's too
                    return type(wrappers[0]).__torch_function__(func, types, args, kwargs)
            if len({tensor.dtype for tensor in operands}) == 1 or is_extension(
                getattr(func, "default", func)
            ):
                return func(*args, **kwargs)
            lifted, named = self._lifted_arguments(name, args, kwargs) if operands else (args, kwargs)
            return func(*lifted, **named)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise_if_out_of_resources(error)
            # These pick a kernel by the real dtype, before any operator is dispatched.
            if name != _ATTENTION and not 0 < len(wrappers) < len(operands):
                raise
        return self._islands.call(name, func, args, kwargs)

    def _with_narrow_arithmetic(self, name: str, operand: torch.Tensor, native: torch.dtype) -> torch.dtype:
        """Notes autocast and TF32, and gives the dtype that the function then returns."""
        if (cast := autocast_dtype(operand)) is not None:
            self._operators.note_cast(cast)
            return cast if name in PRODUCTS and native != torch.float64 else native
        kind = PRODUCTS.get(name)
        if kind and native == torch.float32 and (kind, operand.device) not in self._products:
            with self._islands.natively():
                self._products[kind, operand.device] = float32_arithmetic(kind, operand.device)
        return native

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
        return self._tensors.native_dtype(tensor)

    def _result_dtype(self, name: str, operands: list[torch.Tensor], args: Any, kwargs: Any) -> torch.dtype:
        asked = [v for v in (*args, *kwargs.values()) if isinstance(v, torch.dtype) and v.is_floating_point]
        if asked or name in _NAMED_CASTS:
            return asked[0] if asked else _NAMED_CASTS[name]
        floats = [tensor for tensor in operands if tensor.is_floating_point()]
        if name in ("to", "type_as"):
            floats = floats[-1:]
        floats = [tensor for tensor in floats if tensor.ndim] or floats
        dtypes = list(map(self._native_dtype, floats))
        promoted = [dtype for dtype in dtypes if dtype.itemsize > 1] or dtypes[:1]
        return (
            reduce(torch.promote_types, promoted)
            if len(promoted) > 1
            else next(iter(promoted), self._default)
        )


def _drops_out(args: Any, kwargs: dict[str, Any]) -> bool:
    return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
