"""Runs a float64 graph with ONNX's reference evaluator, where ONNX Runtime lacks the kernels."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, external_data_helper, helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from stillsame.backends.runtimes.onnx.graph import graphs
from stillsame.backends.runtimes.onnx.sessions import Session

# The evaluator computes these with a Python loop over the elements, which takes minutes on an image.
_LOOPED = frozenset({
    "AveragePool", "Col2Im", "ConvInteger", "ConvTranspose", "DeformConv", "GridSample", "LRN", "LpPool",
    "MaxPool", "MaxRoiPool", "MaxUnpool", "NonMaxSuppression", "QLinearConv", "Resize", "RoiAlign",
    "Upsample",
})  # fmt: skip


class Reference:
    """It takes the model over, and reads its external weights into it."""

    def __init__(self, model: ModelProto, folder: Path) -> None:
        external_data_helper.load_external_data_for_model(model, str(folder))
        used = {(node.domain, node.op_type) for graph in graphs(model.graph) for node in graph.node}
        header = {"opset_imports": list(model.opset_import), "ir_version": model.ir_version}
        delegated = [
            type(name, (_InFloat32,), {"op_domain": domain, "header": header})
            for domain, name in used
            if domain or name in _LOOPED
        ]
        self._evaluator = ReferenceEvaluator(model, new_ops=[Conv, Erf, Gelu, *delegated])

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = self._evaluator.run(None, feeds)
        return dict(zip(self._evaluator.output_names, results, strict=True))


class _InFloat32(OpRun):
    """One node on ONNX Runtime's float32 kernel."""

    header: dict[str, Any]

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        node = self.onnx_node
        given = zip(node.input, inputs, strict=True)
        feeds = {name: _cast(array, np.float64, np.float32) for name, array in given if name}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), **self.header)
        results = Session(model, Path(), optimised=False).run(feeds)
        return tuple(_cast(results.get(name, 0), np.float32, np.float64) for name in node.output)


def _cast(value: Any, old: Any, new: Any) -> Any:
    array = np.asarray(value)
    return array.astype(new if array.dtype == old else array.dtype, order="C")


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array, order="C"))


class Erf(OpRun):
    def _run(self, x: Any) -> tuple[Any]:
        return (torch.erf(_tensor(x)).numpy(),)


class Gelu(OpRun):
    def _run(self, x: Any, approximate: str | None = None) -> tuple[Any]:
        return (torch.nn.functional.gelu(_tensor(x), approximate=approximate or "none").numpy(),)


class Conv(OpRun):
    def _run(self, x: Any, weight: Any, bias: Any = None, **attributes: Any) -> tuple[Any]:
        axes = x.ndim - 2
        strides, dilations = (attributes.get(name) or [1] * axes for name in ("strides", "dilations"))
        pads = attributes.get("pads") or [0] * (2 * axes)
        sides = list(zip(pads[:axes], pads[axes:], strict=True))
        if (automatic := attributes.get("auto_pad")) in ("SAME_UPPER", "SAME_LOWER"):
            sizes = zip(x.shape[2:], weight.shape[2:], strides, dilations, strict=True)
            totals = [max((k - 1) * d - (n - 1) % s, 0) for n, k, s, d in sizes]
            sides = [
                (t // 2, t - t // 2) if automatic == "SAME_UPPER" else (t - t // 2, t // 2) for t in totals
            ]
        convolve = getattr(torch, f"conv{axes}d")
        padded = _tensor(np.pad(x, [(0, 0), (0, 0), *sides]))
        offset = None if bias is None else _tensor(bias)
        groups = attributes.get("group") or 1
        return (convolve(padded, _tensor(weight), offset, strides, 0, dilations, groups).numpy(),)
