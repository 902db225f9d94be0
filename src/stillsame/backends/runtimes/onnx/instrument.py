"""Makes every inner value of a graph an output, and lists the results as operators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from stillsame.backends.runtimes.onnx.graph import module_path, needed_inputs, operands
from stillsame.backends.runtimes.onnx.retyping import ADDED
from stillsame.backends.torch.arrays import view_of
from stillsame.core.operators import INPUT, LARGEST_VALUE, Operand, Operator, OperatorKey
from stillsame.core.values import Array

_PLAIN = (
    AttributeProto.FLOAT,
    AttributeProto.INT,
    AttributeProto.STRING,
    AttributeProto.FLOATS,
    AttributeProto.INTS,
)
_VIEWS = {"Expand", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
# A constant this small is a setting, such as a factor or a list of axes, and is given by value.
_LARGEST_SETTING = 8


class Instrument:
    """Edits the model that it is given."""

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._inputs = [value.name for value in needed_inputs(graph)]
        self.outputs = [value.name for value in graph.output]
        self._constants = {tensor.name: _described(tensor) for tensor in graph.initializer}
        self._nodes: list[NodeProto] = []
        live = set(self._inputs)
        for node in graph.node:
            if not live.isdisjoint(operands(node)):
                live.update(filter(None, node.output))
                self._nodes.append(node)
            elif node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self._constants[node.output[0]] = _described(node.attribute[0].t)
            elif node.op_type == "Constant" and node.attribute[0].type in _PLAIN:
                self._constants[node.output[0]] = _plain(node.attribute[0])
            elif node.op_type in ("Cast", "Identity") and node.input[0] in self._constants:
                self._constants[node.output[0]] = self._constants[node.input[0]]
        used = dict.fromkeys(name for node in self._nodes for name in node.input if name)
        derived = [name for name in used if name not in live and name not in self._constants]
        graph.node.extend(helper.make_node("Shape", [name], [_shape_of(name)]) for name in derived)
        made = [name for node in self._nodes for name in node.output if name and name not in self.outputs]
        graph.output.extend(map(helper.make_empty_tensor_value_info, [*made, *map(_shape_of, derived)]))

    def operators(self, values: dict[str, Any]) -> list[Operator]:
        """`values` holds the feeds and the results."""
        listed = [
            Operator(OperatorKey("", INPUT, nth), _value(values[name]))
            for nth, name in enumerate(self._inputs)
        ]
        places = {name: place for place, name in enumerate(self._inputs)}
        seen: Counter[tuple[str, str]] = Counter()
        for node in self._nodes:
            if node.name.startswith(ADDED):  # the list is the same at every precision
                places[node.output[0]] = places[node.input[0]]
                continue
            parents = tuple(dict.fromkeys(places[name] for name in operands(node) if name in places))
            arguments = dict(self._arguments(node, places, values))
            kind = module_path(node), node.op_type
            for name in filter(None, node.output):
                places[name] = len(listed)
                key, view = OperatorKey(*kind, seen[kind]), node.op_type in _VIEWS
                listed.append(Operator(key, _value(values[name]), parents, arguments, view=view))
                seen[kind] += 1
        return listed

    def _arguments(
        self, node: NodeProto, places: dict[str, int], values: dict[str, Any]
    ) -> Iterator[tuple[str, Any]]:
        version = self._opsets.get(node.domain, 1)
        known = defs.has(node.op_type, version, node.domain)
        formals = defs.get_schema(node.op_type, version, node.domain).inputs if known else []
        for place, name in enumerate(node.input):
            role = formals[place].name if place < len(formals) else f"input_{place}"
            if name in places:
                yield role, Operand(places[name], tuple(getattr(values[name], "shape", ())))
            elif name in self._constants:
                yield role, self._constants[name]
            elif name:
                yield role, Operand(None, tuple(values[_shape_of(name)].tolist()))
        yield from ((a.name, _plain(a)) for a in node.attribute if a.type in _PLAIN)


def _shape_of(name: str) -> str:
    return f"{ADDED}shape::{name}"


def _plain(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _described(tensor: TensorProto) -> Any:
    size = int(np.prod(tensor.dims))
    if size <= _LARGEST_SETTING and len(tensor.dims) <= 1 and tensor.data_location != TensorProto.EXTERNAL:
        array = numpy_helper.to_array(tensor)
        if not tensor.dims or array.dtype.kind == "i":
            return array.tolist()
    return Operand(None, tuple(tensor.dims))


def _value(result: Any) -> Array | None:
    leaf = view_of(result)
    return leaf if isinstance(leaf, Array) and leaf.data.size <= LARGEST_VALUE else None
