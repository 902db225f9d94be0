"""Reads, copies and restores NDArrays."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import mxnet as mx
import numpy as np

from ...portable.framework import Framework, Kept
from ...portable.values import same_bits


def context(device: str) -> Any:
    """Devices go by torch's names everywhere else."""
    kind, _, number = device.partition(":")
    return mx.Context("gpu" if kind == "cuda" else kind, int(number or 0))


def _write(array: Any, data: Any) -> None:
    with mx.autograd.pause():
        mx.nd.array(np.reshape(data, array.shape), dtype=array.dtype).copyto(array.as_nd_ndarray())


class _KeptArray(Kept):
    def __init__(self, array: Any, earlier: _KeptArray | None) -> None:
        self._array = array
        self.values: Any = array.asnumpy()
        if earlier is not None and same_bits(self.values, earlier.values):
            self.values = earlier.values

    def restore(self) -> bool:
        with suppress(mx.MXNetError):  # the engine raises here what an earlier operator on it raised
            if same_bits(self._array.asnumpy(), self.values):
                return False
        _write(self._array, self.values)
        return True


class GluonArrays(Framework):
    name, title = "mxnet", "MXNet"
    index_dtype = "int32"
    tensor_type = mx.nd.NDArray

    def array(self, tensor: Any) -> Any:
        return tensor.asnumpy()

    def device(self, tensor: Any) -> str:
        place = tensor.as_nd_ndarray().context
        return f"cuda:{place.device_id}" if place.device_type == "gpu" else "cpu"

    def tensor(self, data: Any, dtype: str, device: str) -> Any:
        make = mx.np.array if mx.npx.is_np_array() else mx.nd.array
        values = np.asarray(data) if mx.npx.is_np_shape() else np.atleast_1d(data)
        return make(values, ctx=context(device), dtype="float32" if dtype == "bfloat16" else dtype)

    def keep(self, tensor: Any, earlier: Any) -> Kept:
        return _KeptArray(tensor, earlier)

    def overwrite(self, tensor: Any, data: Any, *, visibly: bool = False) -> None:
        _write(tensor, data)
