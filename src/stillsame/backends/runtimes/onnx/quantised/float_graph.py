"""A quantised graph in floating point: exact, or with its activations rounded as the file rounds them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, external_data_helper, helper, numpy_helper

from stillsame.backends.runtimes.onnx.graph import editable, graphs, needed_inputs, operands
from stillsame.backends.runtimes.onnx.quantised.fused import is_quantised, spelt_out
from stillsame.backends.runtimes.onnx.rewriting import ADDED
from stillsame.core.capabilities.quantisation import Floats, QuantisedTensor
from stillsame.errors import NotApplicable

# These move or pick values, and so do to integers what they do to the floats that those stand for.
_MOVING = frozenset({
    "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Resize", "Slice",
    "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
})  # fmt: skip

Bounds = tuple[float | None, float | None]


def constants_of(model: ModelProto, folder: Path) -> dict[str, Any]:
    """It reads external weights into the model."""
    external_data_helper.load_external_data_for_model(model, str(folder))
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    made = (node for node in model.graph.node if node.op_type == "Constant")
    tensors |= {node.output[0]: node.attribute[0].t for node in made if node.attribute[0].HasField("t")}
    return {name: numpy_helper.to_array(tensor) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Grid:
    """A scale and a zero point, shaped to broadcast."""

    scale: Floats
    zero: Floats
    dtype: str

    @property
    def bits(self) -> int:
        return int(self.dtype.lstrip("uint"))

    @property
    def limits(self) -> tuple[Floats, Floats]:
        low = 0 if self.dtype.startswith("u") else -(2 ** (self.bits - 1))
        return (low - self.zero) * self.scale, (low + 2**self.bits - 1 - self.zero) * self.scale

    def equals(self, other: Grid) -> bool:
        return bool(np.all(self.scale == other.scale) and np.all(self.zero == other.zero))


class FloatGraph:
    def __init__(self, model: ModelProto, folder: Path) -> None:
        self._model = editable(model)
        graph = self._model.graph
        if any(is_quantised(node) for inner in list(graphs(graph))[1:] for node in inner.node):
            raise NotApplicable("it has quantised operators inside a branch or loop")
        self._constants = constants_of(self._model, folder)
        self.outputs = [value.name for value in graph.output]
        computing = [n for n in graph.node if n.op_type != "Constant" or n.output[0] not in self._constants]
        self.nodes = _needed(spelt_out(computing, self._constants), self.outputs)
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.weights: dict[str, Grid] = {}
        """By the name of each stored integer tensor."""
        self._inputs = [onnx.ValueInfoProto.FromString(v.SerializeToString()) for v in needed_inputs(graph)]
        for node in self.nodes:
            if node.op_type == "DequantizeLinear" and (name := self.origin(node.input[0])) in self._constants:
                grid = self.grid(node, self._constants[name].shape)
                if not self.weights.setdefault(name, grid).equals(grid) or (
                    name != node.input[0] and grid.scale.size > 1
                ):
                    raise NotApplicable(f"{name} has no single scale for each of its values")
        self._require_known()

    def origin(self, name: str) -> str:
        while name in self.makers and self.makers[name].op_type in _MOVING:
            name = self.makers[name].input[0]
        return name

    def maker_behind(self, name: str) -> NodeProto:
        """The node that computed a value, quantisers apart. An empty one for an input."""
        maker = self.makers.get(name, NodeProto())
        return self.maker_behind(maker.input[0]) if is_quantised(maker) else maker

    def weights_behind(self, name: str) -> list[str]:
        """The quantised weight and bias of the layer that computed a value."""
        node = self.maker_behind(name)
        read = [x for x in map(self._dequantised, node.input) if x in self.weights]
        computed = [x for x in node.input if self._dequantised(x) not in self._constants]
        # A bias may be added in a step of its own.
        if node.op_type in ("Add", "Identity") and len(computed) == 1:
            read += self.weights_behind(computed[0])
        return read

    def _dequantised(self, name: str) -> str:
        maker = self.makers.get(name := self.origin(name))
        return self.origin(maker.input[0]) if maker and maker.op_type == "DequantizeLinear" else name

    def _is_integer(self, name: str) -> bool:
        maker = self.makers.get(origin := self.origin(name))
        rounds = maker is not None and maker.op_type in ("QuantizeLinear", "DynamicQuantizeLinear")
        return origin in self.weights or (rounds and maker is not None and origin == maker.output[0])

    def _require_known(self) -> None:
        if any(map(self._is_integer, self.outputs)):
            raise NotApplicable("its outputs are integers")
        for node in self.nodes:
            if node.op_type == "DequantizeLinear":
                known = self._is_integer(node.input[0])
            elif node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear", "Shape", *_MOVING):
                known = True
            else:
                known = not is_quantised(node) and not any(map(self._is_integer, operands(node)))
            if not known:
                raise NotApplicable(f"the float form of its {node.op_type} is not known")

    def grid(self, node: NodeProto, shape: Sequence[int]) -> Grid:
        """Of a `QuantizeLinear` or `DequantizeLinear`, for a tensor of this shape."""
        value, scale_name, zero_name = [*node.input, ""][:3]
        if scale_name not in self._constants or (zero_name and zero_name not in self._constants):
            raise NotApplicable("it computes a scale in a way that is not known")
        scale = self._constants[scale_name]
        zero = self._constants[zero_name] if zero_name else np.zeros_like(scale, np.uint8)
        stored = self._constants.get(value, zero) if node.op_type == "DequantizeLinear" else zero
        if "int" not in stored.dtype.name:
            raise NotApplicable(f"it is quantised to {stored.dtype.name}")
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        axis, block = settings.get("axis", 1), settings.get("block_size", 0)

        def spread(array: Any) -> Any:
            if array.size == 1:
                return array.reshape(())
            if block:
                return array.repeat(block, axis).take(range(shape[axis]), axis)
            return array.reshape(-1, *[1] * (len(shape) - axis % max(len(shape), 1) - 1))

        return Grid(spread(scale), spread(zero.astype(np.float32)), stored.dtype.name)

    def weight(self, name: str) -> QuantisedTensor:
        grid = self.weights[name]
        values = np.asarray((self._constants[name].astype(np.float32) - grid.zero) * grid.scale)
        bits = None if grid.bits == 32 else grid.bits  # a bias takes its scale from the product's operands
        return QuantisedTensor(values, grid.scale, grid.dtype, dtype=grid.scale.dtype.name, bits=bits)

    def float_weights(self, sources: Mapping[str, Floats]) -> dict[str, Floats]:
        return {
            name: np.asarray(sources[name] if name in sources else self.weight(name).values, grid.scale.dtype)
            for name, grid in self.weights.items()
        }

    def in_float(self, bounds: Mapping[str, Bounds] | None) -> tuple[list[NodeProto], dict[str, Floats]]:
        """Nodes, and constants for them. Activations are rounded, or with `bounds` only kept within those."""
        nodes: list[NodeProto] = []
        added: dict[str, Floats] = {}

        def step(kind: str, value: str, result: str, dtype: Any, *numbers: Any) -> str:
            names = ["" if number is None else f"{result}::{n}" for n, number in enumerate(numbers)]
            added.update({n: np.asarray(x, dtype) for n, x in zip(names, numbers, strict=True) if n})
            nodes.append(helper.make_node(kind, [value, *names], [result], name=ADDED + result))
            if kind != "Identity":  # it counts as a step of the layer before it
                layer = self.maker_behind(node.input[0])
                nodes[-1].name = f"{layer.name}::{len(nodes)}"
                nodes[-1].metadata_props.extend(layer.metadata_props)
            return result

        for node in self.nodes:
            value, result = (node.input or [""])[0], node.output[0]
            if node.op_type == "DequantizeLinear":
                factor, offset = self._mismatch(node)
                dtype = self._constants.get(node.input[1], np.float32(0)).dtype
                if np.any(factor != 1):
                    value = step("Mul", value, f"{result}::scaled", dtype, factor)
                if np.any(offset):
                    value = step("Add", value, f"{result}::shifted", dtype, offset)
                step("Identity", value, result, dtype)
            elif node.op_type not in ("QuantizeLinear", "DynamicQuantizeLinear"):
                nodes.append(node)
            elif bounds is None:
                nodes += _there_and_back(node)
            elif (own := bounds.get(result, (None, None))) in ((None, None), (0, None)):
                step("Identity" if own[0] is None else "Relu", value, result, None)
            else:
                step("Clip", value, result, self._constants[node.input[1]].dtype, *own)
        return nodes, added

    def _mismatch(self, node: NodeProto) -> tuple[Any, Any]:
        """The factor and offset that come of reading integers with another scale than they were made with."""
        maker = self.makers.get(self.origin(node.input[0]))
        if maker is None or list(node.input[1:]) in (list(maker.input[1:]), list(maker.output[1:])):
            return 1, 0
        if maker.op_type == "DynamicQuantizeLinear":
            raise NotApplicable("it reads an activation with another activation's scale or zero point")
        made, read = self.grid(maker, ()), self.grid(node, ())
        if made.scale.size > 1 and not made.equals(read):
            raise NotApplicable("it reads an activation with different scales than it was quantised with")
        return read.scale / made.scale, (made.zero - read.zero) * read.scale

    def save(
        self, path: Path, nodes: list[NodeProto], constants: Mapping[str, Floats], shown: Iterable[str] = ()
    ) -> Path:
        """`shown`: inner values to make outputs of."""
        model, held = self._model, {**self._constants, **constants}
        more = [name for name in dict.fromkeys(shown) if name not in self.outputs]
        read = dict.fromkeys([*(name for node in nodes for name in operands(node)), *self.outputs, *more])
        graph = helper.make_graph(
            nodes,
            model.graph.name or "graph",
            self._inputs,
            [*model.graph.output, *map(helper.make_empty_tensor_value_info, more)],
            [numpy_helper.from_array(held[name], name) for name in read if name in held],
        )
        copy = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
        # In floating point the weights may well pass protobuf's limit of 2 GB.
        onnx.save(copy, path, save_as_external_data=True, location=f"{path.name}.data")
        return path


def _there_and_back(node: NodeProto) -> list[NodeProto]:
    there = NodeProto()
    there.CopyFrom(node)
    there.output[0] = f"{node.output[0]}::integers"
    how = node.output[1:] or node.input[1:]
    back = helper.make_node("DequantizeLinear", [there.output[0], *how], node.output[:1])
    back.attribute.extend(a for a in node.attribute if a.name in ("axis", "block_size"))
    return [there, back]


def _needed(nodes: list[NodeProto], outputs: list[str]) -> list[NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(operands(node))
            kept.append(node)
    return kept[::-1]
