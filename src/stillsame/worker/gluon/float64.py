"""A run in float64: every imperative operator goes through one function, which lifts its operands."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mxnet as mx
from mxnet.ndarray import register

from ...portable.constants import Constants
from ...portable.framework import Framework
from ..patching import patched

_NARROW = ("float16", "float32")


@contextmanager
def widened(framework: Framework, tensors: list[Any], constants: Constants) -> Iterator[None]:
    constants.partly_native = True  # several of MXNet's float64 kernels work in float32 inside
    invoke = register._imperative_invoke
    held = {id(tensor) for tensor in tensors}
    ready: dict[int, Any] = {}

    def lifted(array: Any) -> Any:
        if id(array) in ready:
            return ready[id(array)]
        if id(array) not in held and framework.dtype(array) not in _NARROW:
            return array
        values = framework.array(array)
        wide = framework.tensor(constants.wide(values), "float64", framework.device(array))
        if id(array) in held:
            ready[id(array)] = wide
        return wide

    def wide_invoke(handle: Any, operands: Any, keys: Any, given: Any, out: Any, *rest: Any) -> Any:
        with patched(register, "_imperative_invoke", invoke):  # for our own operators
            values = [_wide_dtype(key, value, constants) for key, value in zip(keys, given)]
            stand_in = lifted(out) if isinstance(out, framework.tensor_type) else out
            operands = [stand_in if operand is out else lifted(operand) for operand in operands]
            try:
                result = _waited_for(invoke(handle, operands, keys, values, stand_in, *rest))
            except mx.MXNetError:
                if out is not None:
                    raise
                # No float64 kernel: float32 must do. The next operator lifts its result.
                operands = [x.astype("float32") if framework.dtype(x) == "float64" else x for x in operands]
                return invoke(handle, operands, keys, given, None, *rest)
            if stand_in is out:
                return result
            framework.overwrite(out, framework.array(stand_in))
            return out

    with patched(register, "_imperative_invoke", wide_invoke):
        yield


def _waited_for(result: Any) -> Any:
    for array in result if isinstance(result, (list, tuple)) else [result]:
        array.wait_to_read()
    return result


def _wide_dtype(key: str, value: Any, constants: Constants) -> Any:
    if key != "dtype" or str(value) not in _NARROW:
        return value
    constants.note_cast(str(value))
    return "float64"
