"""Spells out integer operators as float operators between `DequantizeLinear` and `QuantizeLinear`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from stillsame.backends.runtimes.onnx.rewriting import ADDED
from stillsame.errors import NotApplicable

# By operator, how many operands it takes, each as a value, a scale and a zero point.
_STATIC = {
    "QLinearConv": 2, "QLinearMatMul": 2, "QGemm": 2, "QLinearAdd": 2, "QLinearMul": 2, "QLinearSigmoid": 1,
    "QLinearLeakyRelu": 1, "QLinearSoftmax": 1, "QLinearAveragePool": 1, "QLinearGlobalAveragePool": 1,
}  # fmt: skip
_DYNAMIC = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_PLAIN = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
_MARKS = ("Quant", "QLinear", "QGemm", "QAttention", "QEmbed", "QOrdered", "QMoE", "Integer", "NBits", "Bnb4")


def is_quantised(node: NodeProto) -> bool:
    return node.op_type in _PLAIN or any(mark in node.op_type for mark in _MARKS)


def spelt_out(nodes: Sequence[NodeProto], constants: dict[str, Any]) -> list[NodeProto]:
    """It adds the scales of biases to `constants`, and leaves nodes behind whose results nothing reads."""
    return _Speller(nodes, constants).nodes


class _Speller:
    def __init__(self, nodes: Sequence[NodeProto], constants: dict[str, Any]) -> None:
        self._constants = constants
        self._makers = {name: node for node in nodes for name in node.output}
        self._names = (f"{ADDED}spelt::{number}" for number in count())
        self.nodes: list[NodeProto] = []
        for node in nodes:
            if node.op_type in _STATIC:
                self._static(node)
            elif node.op_type == "QLinearConcat":
                operands = [self._dequantised(*node.input[i : i + 3]) for i in range(2, len(node.input), 3)]
                self._quantised(node, "Concat", operands, node.input[:2])
            elif not (node.op_type == "Mul" and self._dynamic(node)):
                self.nodes.append(node)

    def _dequantised(self, value: str, scale: str, zero: str = "", axis: int = 0) -> str:
        name = next(self._names)
        self.nodes.append(helper.make_node("DequantizeLinear", [value, scale, zero], [name], axis=axis))
        return name

    def _float(self, original: NodeProto, kind: str, operands: list[str], result: str) -> None:
        node = helper.make_node(kind, operands, [result], name=original.name)
        node.metadata_props.extend(original.metadata_props)
        for attribute in original.attribute:
            if attribute.name == "channels_last" and attribute.i:
                raise NotApplicable(f"its {original.op_type} has channels last")
            if attribute.name not in ("channels_last", "opset"):
                node.attribute.append(attribute)
        self.nodes.append(node)

    def _quantised(self, node: NodeProto, kind: str, operands: list[str], how: Sequence[str]) -> None:
        result = next(self._names) if any(how) else node.output[0]
        self._float(node, kind, operands, result)
        if any(how):
            self.nodes.append(helper.make_node("QuantizeLinear", [result, *how], node.output))

    def _static(self, node: NodeProto) -> None:
        kind, given = node.op_type.removeprefix("Q").removeprefix("Linear"), [*node.input, "", "", ""]
        by_row = kind == "Conv" or any(a.name == "transB" and a.i for a in node.attribute)
        end = 3 * _STATIC[node.op_type]
        axis = 0 if by_row else -1
        operands = [self._dequantised(given[i], given[i + 1], given[i + 2], axis) for i in range(0, end, 3)]
        bias, how = (given[6], given[7:9]) if kind == "Gemm" else (given[end + 2], given[end : end + 2])
        if bias:
            scale = next(self._names)
            self._constants[scale] = np.asarray(self._constants[given[1]] * self._constants[given[4]])
            operands.append(self._dequantised(bias, scale))
        self._quantised(node, kind, operands, how)

    def _dynamic(self, node: NodeProto) -> bool:
        """An integer product, cast to float and multiplied by the product of its operands' scales."""
        made = {maker.op_type: maker for name in node.input if (maker := self._makers.get(name))}
        if made.keys() != {"Cast", "Mul"}:
            return False
        product, scales = self._makers.get(made["Cast"].input[0]), list(made["Mul"].input)
        if product is None or product.op_type not in _DYNAMIC:
            return False
        x, weight, x_zero, weight_zero = [*product.input, "", ""][:4]
        if scales[1] in self._makers.get(x, NodeProto()).output:
            scales.reverse()
        kind = _DYNAMIC[product.op_type]
        operands = [
            self._dequantised(x, scales[0], x_zero),
            self._dequantised(weight, scales[1], weight_zero, 0 if kind == "Conv" else -1),
        ]
        self._float(product, kind, operands, node.output[0])
        return True
