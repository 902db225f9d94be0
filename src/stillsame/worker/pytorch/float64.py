"""A run in float64 that the model's code cannot tell from a native one, with no dispatch mode to lean on.

`model.double()` would not do: it refreshes caches, and much model code casts to float32 inside.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ...portable.constants import WideConstants
from ...portable.framework import Framework
from ..snapshot import patched
from .tensors import real_dtype

_CASTS = ("float", "half", "bfloat16", "to", "type")
_UNDOCUMENTED = ("softmax", "log_softmax")


@contextmanager
def widened(framework: Framework, tensors: list[Any], constants: WideConstants) -> Iterator[None]:
    own = getattr(torch, constants.own)
    with ExitStack() as stack:
        made: dict[Any, Any] = {}
        for tensor in tensors:
            values = framework.array(tensor) if tensor.layout == torch.strided else None
            if values is not None:
                key = (framework.memory(tensor), tensor.shape, tensor.stride())
                if key not in made:
                    made[key] = framework.tensor(constants.wide(values), "float64", framework.device(tensor))
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = made[key]
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        for holder, name in _taking_a_dtype():
            stack.enter_context(patched(holder, name, _with_wide_dtype(getattr(holder, name), constants)))
        for name in filter(functools.partial(hasattr, torch.Tensor), _CASTS):
            stack.enter_context(patched(torch.Tensor, name, _staying_wide(name, constants)))
        stack.enter_context(patched(torch, "from_numpy", _from_numpy(constants)))
        # So that branches, cache keys and `finfo` constants stay those of a native run.
        native = property(lambda tensor: own if real_dtype(tensor) == torch.float64 else real_dtype(tensor))
        stack.enter_context(patched(torch.Tensor, "dtype", native))
        yield


@functools.lru_cache(maxsize=None)
def _taking_a_dtype() -> list[tuple[Any, str]]:
    """They are written in C, so only their documentation gives their arguments."""
    functions: dict[tuple[Any, str], Any] = {
        **{(torch, n): f for n, f in vars(torch).items()},
        **{(torch.Tensor, n): f for n, f in vars(torch.Tensor.__mro__[1]).items()},
    }
    return [
        place
        for place, function in functions.items()
        if inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
        if place[1] in _UNDOCUMENTED
        or (place[1] not in _CASTS and "dtype=" in (function.__doc__ or "")[:300])
    ]


def _name(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]


def _with_wide_dtype(function: Any, constants: WideConstants) -> Callable[..., Any]:
    def wide(*args: Any, **kwargs: Any) -> Any:
        if getattr(kwargs.get("dtype"), "is_floating_point", False):
            constants.note_cast(_name(kwargs["dtype"]))
            kwargs["dtype"] = torch.float64
        return function(*args, **kwargs)

    return wide


def _staying_wide(name: str, constants: WideConstants) -> Callable[..., Any]:
    cast = getattr(torch.Tensor, name)

    def wide_cast(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        result = cast(tensor, *args, **kwargs)
        if (
            not isinstance(result, torch.Tensor)
            or not result.is_floating_point()
            or real_dtype(result) == torch.float64
        ):
            return result
        constants.note_cast(_name(real_dtype(result)))
        return tensor.double().to(result.device)

    return wide_cast


def _from_numpy(constants: WideConstants) -> Callable[[Any], Any]:
    plain = torch.from_numpy

    def from_numpy(array: Any) -> Any:
        narrow = array.dtype.kind == "f" and array.dtype.itemsize < 8
        constants.partly_native |= narrow
        return plain(array).double() if narrow else plain(array)

    return from_numpy
