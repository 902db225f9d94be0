"""A run in float64, for versions that have no dispatch mode.

`model.double()` would not do: it refreshes caches, and much model code casts to float32 inside.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..constants import Constants
from ..framework import Framework
from ..patching import patched

_NAMED_CASTS = {"float": "float32", "half": "float16", "bfloat16": "bfloat16"}


@contextmanager
def widened(framework: Framework, tensors: list[Any], constants: Constants) -> Iterator[None]:
    """The snapshot around the run gives the tensors their own data back."""
    made: dict[Any, Any] = {}
    # The narrow data is kept until all are done, or its address could be given out again.
    for tensor, _narrow in [(tensor, tensor.data) for tensor in tensors if tensor.layout == torch.strided]:
        values = framework.array(tensor)
        if values is not None:
            key = (framework.memory(tensor), tensor.shape, tensor.stride())
            if key not in made:
                made[key] = framework.tensor(constants.wide(values), "float64", framework.device(tensor))
            tensor.data = made[key]
    own, finfo = getattr(torch, constants.own), torch.finfo
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        # Masks and epsilons that follow the dtype stay those of a native run.
        stack.enter_context(
            patched(torch, "finfo", lambda dtype=own: finfo(own if dtype == torch.float64 else dtype))
        )
        for name in ("float32", "float"):  # for every `dtype=torch.float32`, and every test against it
            stack.enter_context(patched(torch, name, torch.float64))
        stack.enter_context(patched(torch, "FloatTensor", torch.DoubleTensor))
        for name in (*_NAMED_CASTS, "to", "type"):
            if hasattr(torch.Tensor, name):
                stack.enter_context(patched(torch.Tensor, name, _staying_wide(framework, name, constants)))
        stack.enter_context(patched(torch, "from_numpy", _from_numpy(constants)))
        yield


def _staying_wide(framework: Framework, name: str, constants: Constants) -> Callable[..., Any]:
    cast = getattr(torch.Tensor, name)

    def wide_cast(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        result = cast(tensor, *args, **kwargs)
        if (
            not isinstance(result, torch.Tensor)
            or not result.is_floating_point()
            or result.dtype == torch.float64
        ):
            return result
        constants.note_cast(framework.dtype(result))
        return tensor.double().cuda(result.device) if result.is_cuda else tensor.double().cpu()

    return wide_cast


def _from_numpy(constants: Constants) -> Callable[[Any], Any]:
    plain = torch.from_numpy

    def from_numpy(array: Any) -> Any:
        narrow = array.dtype.kind == "f" and array.dtype.itemsize < 8
        constants.partly_native |= narrow
        return plain(array).double() if narrow else plain(array)

    return from_numpy
