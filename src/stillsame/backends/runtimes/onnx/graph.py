"""Reads an ONNX file, and the facts about its graph that need no run."""

from __future__ import annotations

import ast
import math
from collections import Counter
from collections.abc import Iterator
from graphlib import TopologicalSorter
from pathlib import Path

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from stillsame.backends.runtimes.graph import Port, scoped_path
from stillsame.errors import UsageError, one_line

FLOATS: dict[int, str] = {
    TensorProto.DOUBLE: "float64",
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
}
FLOAT_CODES = {name: code for code, name in FLOATS.items()}


def read_model(path: Path) -> ModelProto:
    """External weights stay on disk."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:  # protobuf's error types depend on its build
        raise UsageError(
            f"{path} is damaged or is not an ONNX file ({one_line(error, 120)}). Export or copy it again."
        ) from None
    if not model.graph.output:
        raise UsageError(f"{path} is damaged or is not an ONNX file: it has no graph. Export it again.")
    for tensor in stored_tensors(model.graph):
        if tensor.data_location == TensorProto.EXTERNAL:
            _require_data(tensor, path)
    return model


def _require_data(tensor: TensorProto, path: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    data = path.parent / entries.get("location", "")
    if not data.is_file():
        raise UsageError(f"{path} keeps its weights in {data}, which is missing. Copy that file beside it.")
    end = sum(int(entries[key]) for key in ("offset", "length") if entries.get(key, "").isdecimal())
    if data.stat().st_size < end:
        raise UsageError(f"{data}, which holds the weights of {path}, is cut short. Copy it again.")


def editable(model: ModelProto) -> ModelProto:
    """A copy with its functions inlined and its nodes in an order that they can run in."""
    if model.functions:
        copy = onnx.inliner.inline_local_functions(model)
    else:
        copy = ModelProto()
        copy.CopyFrom(model)
    nodes = list(copy.graph.node)
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    needs = {i: [makers[name] for name in operands(node) if name in makers] for i, node in enumerate(nodes)}
    # The format demands that order, but ONNX Runtime does not, and its own tools write files without it.
    if any(earlier > place for place in needs for earlier in needs[place]):
        del copy.graph.node[:]
        copy.graph.node.extend(nodes[place] for place in TopologicalSorter(needs).static_order())
    return copy


def operands(node: NodeProto) -> Iterator[str]:
    """Its inputs, and the names that its branches or body read."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {name for part in graph.node for name in part.output}
        yield from (name for part in graph.node for name in operands(part) if name not in own)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """This one, and the branches and loop bodies in it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs(inner)


def stored_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    for part in graphs(graph):
        yield from part.initializer
        yield from (a.t for node in part.node for a in node.attribute if a.HasField("t"))


def needed_inputs(graph: GraphProto) -> list[onnx.ValueInfoProto]:
    """Older files list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def port_of(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    shape = [axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim]
    return Port(value.name, dtype, shape if tensor.HasField("shape") else None)


def main_dtype(graph: GraphProto) -> str | None:
    sizes: Counter[str] = Counter()
    for tensor in stored_tensors(graph):
        if tensor.data_type in FLOATS and tensor.dims:
            sizes[FLOATS[tensor.data_type]] += math.prod(tensor.dims)
    declared = (FLOATS.get(value.type.tensor_type.elem_type) for value in (*graph.input, *graph.output))
    return max(sizes, key=sizes.__getitem__, default=next(filter(None, declared), None))


def module_path(node: NodeProto) -> str:
    """The PyTorch module that a node came from, as far as the exporter noted it."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            try:
                return str(ast.literal_eval(entry.value)[-2])  # the last is the node's own name
            except (ValueError, SyntaxError, LookupError, TypeError):
                return ""
    return scoped_path(node.name)
