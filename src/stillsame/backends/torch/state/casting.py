"""A cast to a wider dtype and back, through the model's own `to`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.state.placement import Placement
from stillsame.backends.torch.state.reachable import everything
from stillsame.backends.torch.state.snapshot import is_large_and_plain
from stillsame.errors import NotApplicable

_NEED_NO_VALUES = frozenset(
    {"data", "dtype", "device", "shape", "grad", "requires_grad", "is_leaf", "layout", "ndim"}
    | {"dim", "size", "numel", "is_floating_point", "is_complex", "_has_compatible_shallow_copy_type"}
)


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

    def is_placeholder(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and private.storage_key(value) in self._sources

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "to" and not kwargs and (cast := self._cast(*args)) is not None:
            return cast
        asked = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name
        if asked not in _NEED_NO_VALUES and any(
            map(self.is_placeholder, nested.tensors((args, kwargs)).values())
        ):
            self.used = True
            raise ValuesNeeded
        return func(*args, **kwargs)

    def _cast(self, tensor: torch.Tensor, *target: Any) -> torch.Tensor | None:
        """For `to(device, dtype, non_blocking)` with no device, as `Module.to` calls it."""
        if len(target) != 3 or target[0] is not None or not isinstance(dtype := target[1], torch.dtype):
            return None
        if self.is_placeholder(tensor):
            source = self._sources[private.storage_key(tensor)][0]
            return tensor if dtype == tensor.dtype else source.to(dtype, copy=True)
        plain = isinstance(tensor, nn.Parameter) and is_large_and_plain(tensor)
        if not plain or dtype.itemsize <= tensor.dtype.itemsize:
            return None
        placeholder = tensor.new_zeros((), dtype=dtype).expand(tensor.shape)
        self._sources[private.storage_key(placeholder)] = tensor.data, placeholder  # held, to keep its key
        return placeholder


def through_wider_dtype_deferred(model: nn.Module) -> None:
    """As `through_wider_dtype` in a third of the memory, unless it raises `ValuesNeeded`."""
    deferred = _DeferredWidening()
    try:
        with deferred:
            through_wider_dtype(model)
    finally:  # the model may have caught the error
        if deferred.used or any(map(deferred.is_placeholder, everything([model]))):
            raise ValuesNeeded


def through_wider_dtype(model: nn.Module) -> None:
    """`model.double().float()`, or the like for the model's own dtype. It loses nothing."""
    own = Placement.of(model.modules())
    if own.dtype in (None, torch.float64):
        raise NotApplicable("the model has no weights that a wider dtype would hold")
    before = {name: t.dtype for name, t in (*model.named_parameters(), *model.named_buffers())}
    if any(dtype.is_complex for dtype in before.values()):
        raise NotApplicable("a cast to a real dtype would lose the model's complex values")
    model.to(torch.float32 if own.device and own.device.type == "mps" else torch.float64)
    # Tensors that were kept in another dtype than the rest go back to theirs, unrounded.
    others = {
        name: tensor.data.to(before[name])
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if name in before and before[name] != own.dtype
    }
    model.to(own.dtype)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in others:
            tensor.data = others[name]
