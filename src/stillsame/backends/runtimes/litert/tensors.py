"""An interpreter's tensors as real numbers, and under the modules that they came from."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from stillsame.backends.runtimes.graph import OperatorLog, Port
from stillsame.core.run import Operator

Details = dict[str, Any]
"""What the interpreter tells of one tensor."""

_VIEWS = {"BROADCAST_TO", "EXPAND_DIMS", "RESHAPE", "SLICE", "SPLIT", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE"}
_CLASS_AND_ATTRIBUTE = re.compile(r".*\._*[^._]+_([^.]+)")


def port_of(name: str, details: Details) -> Port:
    """A quantised input takes real numbers, or its own integers."""
    dtype = None if details["quantization"][0] else np.dtype(details["dtype"])
    return Port(name, dtype, [size if size >= 0 else None for size in details["shape_signature"].tolist()])


def write(interpreter: Any, details: Details, values: Any) -> None:
    scale, zero = details["quantization"]
    if scale and values.dtype.kind == "f":
        limits = np.iinfo(details["dtype"])
        values = np.clip(np.round(values / scale) + zero, limits.min, limits.max).astype(details["dtype"])
    interpreter.set_tensor(details["index"], values)


def read(interpreter: Any, details: Details) -> Any:
    values, (scale, zero) = interpreter.get_tensor(details["index"]), details["quantization"]
    return (values.astype(np.float32) - zero) * np.float32(scale) if scale else values


def operators(interpreter: Any, inputs: list[Details]) -> list[Operator]:
    """After a run that kept every tensor."""
    tensors = {details["index"]: details for details in interpreter.get_tensor_details()}
    outputs = {details["index"] for details in interpreter.get_output_details()}
    log = OperatorLog({details["index"]: read(interpreter, details) for details in inputs})
    for node in interpreter._get_ops_details():
        operands, made = (
            node["inputs"].tolist(),
            [tensors[i] for i in node["outputs"].tolist() if i in tensors],
        )
        if made and not log.places.keys().isdisjoint(operands):
            results = {details["index"]: _kept(interpreter, details) for details in made}
            kind, named = node["op_name"], made[0]
            if named["index"] in outputs:  # it is named after the signature, and its weight after the module
                named = next((tensors[i] for i in operands if i in tensors and i not in log.places), named)
            log.add(module_path(named["name"]), kind, operands, results, view=kind in _VIEWS)
    return log.operators


def _kept(interpreter: Any, details: Details) -> Any:
    try:
        return read(interpreter, details)
    except ValueError:  # it is empty, or is a resource and no array
        return None


def module_path(name: str) -> str:
    """From a name such as my.Net/torch.nn.Linear_fc;1, or TensorFlow's net/fc/MatMul;net/fc/BiasAdd.

    The converter leaves out containers that are never called, such as a ModuleList.
    """
    scopes = name.partition(";")[0].split("/")[1:]
    found = [_CLASS_AND_ATTRIBUTE.fullmatch(scope) for scope in scopes]
    return ".".join(part[1] for part in found if part) if any(found) else ".".join(scopes[:-1])
