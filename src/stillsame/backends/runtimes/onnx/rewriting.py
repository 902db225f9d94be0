"""Changed copies of a graph: in one floating-point dtype, or with every inner value as an output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    defs,
    helper,
    numpy_helper,
)

from stillsame.backends.runtimes.graph import OperatorLog
from stillsame.backends.runtimes.onnx.graph import (
    FLOAT_CODES,
    FLOATS,
    editable,
    graphs,
    module_path,
    needed_inputs,
    operands,
)
from stillsame.backends.torch.arrays import view_of
from stillsame.core.run import Operand, Operator
from stillsame.core.values import unit_roundoff

_DTYPE_ATTRIBUTES = ("to", "dtype")
ADDED = "stillsame::"
"""Starts the name of each node and value that the file did not have."""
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


def narrow_casts(model: ModelProto, own: str | None) -> frozenset[str]:
    nodes = (node for graph in graphs(model.graph) for node in graph.node if node.op_type == "Cast")
    targets = {FLOATS[a.i] for node in nodes for a in node.attribute if a.name == "to" and a.i in FLOATS}
    return frozenset(name for name in targets if unit_roundoff(name) > unit_roundoff(own or "float32"))


def retyped(model: ModelProto, dtype: str, round_to: str | None = None) -> ModelProto:
    """Weights stay as they are stored and are cast in the graph, so external ones need no reading."""
    copy = editable(model)
    opsets = {entry.domain: entry.version for entry in copy.opset_import}
    retyper = _Retyper(FLOAT_CODES[dtype], FLOAT_CODES.get(round_to or ""), opsets)
    for graph in reversed(list(graphs(copy.graph))):  # inner ones first: rebuilding a graph copies them
        retyper.retype(graph)
    return copy


class _Retyper:
    def __init__(self, target: int, round_to: int | None, opsets: dict[str, int]) -> None:
        self._target, self._round_to, self._opsets = target, round_to, opsets
        self._names = (f"{ADDED}{number}" for number in count())

    def retype(self, graph: GraphProto) -> None:
        inputs = needed_inputs(graph)
        del graph.input[:], graph.value_info[:]
        graph.input.extend(inputs)
        for value in (*graph.input, *graph.output):
            self._declare(value.type)
        nodes: list[NodeProto] = []
        for tensor in graph.initializer:
            if tensor.data_type in FLOATS:
                name, tensor.name = tensor.name, next(self._names)
                nodes += self._lifted(tensor.name, name, rounds=bool(tensor.dims))
        for node in graph.node:
            nodes += self._around(node)
        del graph.node[:]
        graph.node.extend(nodes)

    def _declare(self, declared: TypeProto) -> None:
        if declared.HasField("sequence_type"):
            self._declare(declared.sequence_type.elem_type)
        elif declared.tensor_type.elem_type in FLOATS:
            declared.tensor_type.elem_type = self._target

    def _cast(self, source: str, result: str, to: int) -> NodeProto:
        return helper.make_node("Cast", [source], [result], name=next(self._names), to=to)

    def _lifted(self, source: str, result: str, *, rounds: bool = False) -> list[NodeProto]:
        if not rounds or self._round_to is None:
            return [self._cast(source, result, self._target)]
        rounded = next(self._names)
        return [self._cast(source, rounded, self._round_to), self._cast(rounded, result, self._target)]

    def _around(self, node: NodeProto) -> list[NodeProto]:
        """The node, between casts wherever its operator does not admit the wider dtype."""
        before, after = [], []
        for attribute in node.attribute:
            if attribute.name in _DTYPE_ATTRIBUTES and attribute.i in FLOATS:
                attribute.i = self._target
        version = self._opsets.get(node.domain, 1)
        known = defs.has(node.op_type, version, node.domain)
        schema = defs.get_schema(node.op_type, version, node.domain) if known else None
        for place in _float32_places(schema.inputs, node.input) if schema else ():
            before.append(self._cast(node.input[place], next(self._names), TensorProto.FLOAT))
            node.input[place] = before[-1].output[0]
        narrow = list(_float32_places(schema.outputs, node.output)) if schema else []
        for place in [0] if _makes_float_constant(node) else narrow:
            name, node.output[place] = node.output[place], next(self._names)
            rounds = node.op_type == "Constant" and any(a.t.dims for a in node.attribute)
            after += self._lifted(node.output[place], name, rounds=rounds)
        return [*before, node, *after]


def _float32_places(formals: Sequence[defs.OpSchema.FormalParameter], names: Sequence[str]) -> Iterator[int]:
    for place, (formal, name) in enumerate(zip(formals, names, strict=False)):
        if name and "tensor(float)" in formal.types and "tensor(double)" not in formal.types:
            yield place


def _makes_float_constant(node: NodeProto) -> bool:
    if node.op_type not in ("Constant", "ConstantOfShape"):
        return False
    # With no value given, the fill is a float32 zero.
    return all(a.t.data_type in FLOATS or a.name.startswith("value_float") for a in node.attribute)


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
        log = OperatorLog({name: view_of(values[name]) for name in self._inputs})
        for node in self._nodes:
            if node.name.startswith(ADDED):  # the list is the same at every precision
                log.places[node.output[0]] = log.places[node.input[0]]
                continue
            results = {name: view_of(values[name]) for name in node.output if name}
            arguments, view = dict(self._arguments(node, log, values)), node.op_type in _VIEWS
            log.add(module_path(node), node.op_type, operands(node), results, arguments, view=view)
        return log.operators

    def _arguments(
        self, node: NodeProto, log: OperatorLog, values: dict[str, Any]
    ) -> Iterator[tuple[str, Any]]:
        version = self._opsets.get(node.domain, 1)
        known = defs.has(node.op_type, version, node.domain)
        formals = defs.get_schema(node.op_type, version, node.domain).inputs if known else []
        for place, name in enumerate(node.input):
            role = formals[place].name if place < len(formals) else f"input_{place}"
            if name in log.places:
                yield role, log.operand(name, getattr(values[name], "shape", ()))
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
