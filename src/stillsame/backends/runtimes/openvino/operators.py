"""Every inner value of an OpenVINO graph, under the module that it came from."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from stillsame.backends.runtimes.graph import OperatorLog, scoped_path
from stillsame.core.run import Operator

_VIEWS = {"Broadcast", "Reshape", "Slice", "Split", "Squeeze", "StridedSlice", "Transpose", "Unsqueeze"}
_NO_VALUE = {"Parameter", "Result", "Assign"}
_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


def dtype_name(element_type: Any) -> str:
    """As NumPy and torch spell it."""
    name = str(element_type.get_type_name()).replace("boolean", "bool")
    return re.sub(r"^(f|bf|i|u)(?=\d+$)", lambda kind: _KINDS[kind[0]], name)


def array_of(tensor: Any) -> Any:
    if dtype_name(tensor.element_type) == "bfloat16":  # its bits come in a float16 array
        return (tensor.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return tensor.str_data if dtype_name(tensor.element_type) == "string" else np.array(tensor.data)


def _key(output: Any) -> tuple[str, int]:
    return output.get_node().get_name(), output.get_index()


class Instrument:
    """Makes every value that depends on an input an output of the model that it is given."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._inputs = [_key(port) for port in model.inputs]
        self._nodes: list[Any] = []
        live = set(self._inputs)
        for node in model.get_ordered_ops():
            if node.get_type_name() not in _NO_VALUE and not live.isdisjoint(map(_key, node.input_values())):
                live.update(map(_key, node.outputs()))
                self._nodes.append(node)
        self._paths = _module_paths(self._nodes)
        # One that nothing reads, such as the indices of a pooling, may have no kernel.
        model.add_outputs([port for node in self._nodes for port in node.outputs() if port.target_inputs])
        self._results = [_key(result.input_value(0)) for result in model.get_results()]

    def operators(self, feeds: list[Any], results: list[Any]) -> list[Operator]:
        log = OperatorLog(dict(zip(self._inputs, feeds, strict=True)))
        values = dict(zip(self._results, results, strict=True))
        for node in self._nodes:
            kind, made = node.get_type_name(), map(_key, node.outputs())
            log.add(
                self._paths[node.get_name()],
                kind,
                map(_key, node.input_values()),
                {key: values[key] for key in made if key in values},
                {
                    name: value
                    for name, value in node.get_attributes().items()
                    if isinstance(value, int | float | str | list)
                },
                view=kind in _VIEWS,
            )
        return log.operators


def _module_paths(nodes: list[Any]) -> dict[str, str]:
    """A node is named as in __module.layer1.0.relu/aten::relu/Relu, or /layer1/relu/Relu if from ONNX.

    One that was folded has no such name, and is put beside the module that reads its result.
    """
    named: dict[str, str] = {}
    paths: dict[str, str] = {}
    for node in nodes:
        name = node.get_friendly_name()
        if name.startswith("__module."):
            named[node.get_name()] = name.removeprefix("__module.").partition("/")[0]
        elif name.startswith(("aten::", "prim::", "/")):
            named[node.get_name()] = scoped_path(name)
    for node in reversed(nodes):
        readers = sorted(port.get_node().get_name() for own in node.outputs() for port in own.target_inputs)
        beside = (named[r].rpartition(".")[0] if r in named else paths.get(r, "") for r in readers)
        paths[node.get_name()] = named.get(node.get_name(), next(beside, ""))
    return paths
