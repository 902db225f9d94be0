"""A cast to a wider dtype and back, through the calls that users write."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.state.placement import Placement, has_float64
from stillsame.backends.torch.state.reachable import everything
from stillsame.backends.torch.state.snapshot import is_large_and_plain
from stillsame.errors import NotApplicable, NothingToCheck

_NEED_NO_VALUES = frozenset(
    {"data", "dtype", "device", "shape", "grad", "requires_grad", "is_leaf", "layout", "ndim"}
    | {"dim", "size", "numel", "is_floating_point", "is_complex", "_has_compatible_shallow_copy_type"}
)
_METHODS = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
}

_Cast = Callable[[nn.Module, torch.dtype], None]


class ValuesNeeded(NotApplicable):
    """The model's own code used a widened tensor, so the cast has to be made in full."""


class _DeferredWidening(TorchFunctionMode):
    """Widening loses nothing, so a large parameter is only marked as wide, and copied on its way back.

    The wide weights would take twice the model's memory.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[int | None, tuple[torch.Tensor, torch.Tensor]] = {}
        self.used = False
        self.copies = True
        """False for all but the last of several round trips, so that they make one copy between them."""

    def is_placeholder(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and private.storage_key(value) in self._sources

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        dtype = None if kwargs else _dtype_asked_for(name, tuple(args[1:]))
        if dtype is not None and (cast := self._cast(args[0], dtype)) is not None:
            return cast
        asked = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name
        if asked not in _NEED_NO_VALUES and any(
            map(self.is_placeholder, nested.tensors((args, kwargs)).values())
        ):
            self.used = True
            raise ValuesNeeded
        return func(*args, **kwargs)

    def _cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
        if self.is_placeholder(tensor):
            source = self._sources[private.storage_key(tensor)][0]
            return tensor if dtype == tensor.dtype else source.to(dtype, copy=self.copies)
        plain = isinstance(tensor, nn.Parameter) and is_large_and_plain(tensor)
        if not plain or dtype.itemsize <= tensor.dtype.itemsize:
            return None
        placeholder = tensor.new_zeros((), dtype=dtype).expand(tensor.shape)
        self._sources[private.storage_key(placeholder)] = tensor.data, placeholder  # held, to keep its key
        return placeholder


def _dtype_asked_for(method: str, arguments: tuple[Any, ...]) -> torch.dtype | None:
    """By `double()` and its like, or by `to(device, dtype, non_blocking)` as `Module.to` calls it."""
    if method == "to" and len(arguments) == 3 and arguments[0] is None:
        return arguments[1] if isinstance(arguments[1], torch.dtype) else None
    return None if arguments else next((dtype for dtype, name in _METHODS.items() if name == method), None)


def through_wider_dtype_deferred(model: nn.Module) -> None:
    """As `through_wider_dtype` in a third of the memory, unless it raises `ValuesNeeded`."""
    deferred, casts = _DeferredWidening(), _casts(model)
    try:
        with deferred:
            for cast in casts:
                deferred.copies = cast is casts[-1]
                _there_and_back(model, cast)
    finally:  # the model may have caught the error
        if deferred.used or any(map(deferred.is_placeholder, everything([model]))):
            raise ValuesNeeded


def through_wider_dtype(model: nn.Module) -> None:
    """`model.to(torch.float64).to(torch.float32)`, or the like for the model's own dtype."""
    for cast in _casts(model):
        _there_and_back(model, cast)


def _casts(model: nn.Module) -> list[_Cast]:
    """`double()` and its like do a part of what `to` does, unless the model has its own."""
    kind = type(model)
    own = any(getattr(kind, name) is not getattr(nn.Module, name) for name in _METHODS.values())
    return [_by_method, _by_to] if own else [_by_to]


def _by_method(model: nn.Module, dtype: torch.dtype) -> None:
    getattr(model, _METHODS[dtype])()


def _by_to(model: nn.Module, dtype: torch.dtype) -> None:
    with warnings.catch_warnings():  # the finding says so, and where
        warnings.filterwarnings("ignore", "Casting complex values to real")
        model.to(dtype)


def _there_and_back(model: nn.Module, cast: _Cast) -> None:
    own = Placement.of(model.modules())
    before = {name: t.dtype for name, t in (*model.named_parameters(), *model.named_buffers())}
    # `to` makes complex tensors real, even where the rest is as wide as can be.
    has_complex = any(dtype.is_complex for dtype in before.values())
    if own.dtype is None or (own.dtype == torch.float64 and not has_complex):
        raise NothingToCheck("the model has no weights that a wider dtype would hold")
    cast(model, torch.float32 if own.device and not has_float64(own.device) else torch.float64)
    # Tensors that were kept in another dtype than the rest go back to theirs, unrounded.
    others = {
        name: tensor.data.to(before[name])
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if name in before and before[name] != own.dtype
    }
    cast(model, own.dtype)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in others:
            tensor.data = others[name]
