"""Takes the quantisers out of an ONNX file, and measures what they do on the way."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto

from stillsame.backends.runtimes.graph import Values
from stillsame.backends.runtimes.onnx.executor import Executor
from stillsame.backends.runtimes.onnx.graph import editable, graphs, module_path
from stillsame.backends.runtimes.onnx.quantised.float_graph import Bounds, FloatGraph, Grid, constants_of
from stillsame.backends.runtimes.onnx.quantised.fused import is_quantised
from stillsame.backends.runtimes.onnx.sessions import Session, error_text
from stillsame.core.capabilities.quantisation import (
    Floats,
    KernelError,
    LayerError,
    QuantisedTensor,
    Quantisers,
    RangeUse,
    Unquantised,
)
from stillsame.core.gap import measure
from stillsame.core.runner import NATIVE, Inputs, Runner
from stillsame.core.values import Array
from stillsame.errors import StepFailed, raise_if_out_of_resources

_SUFFIX = "_quantized"
_EXACT = "::exact"


def float_tensors(executor: Executor) -> dict[str, Floats]:
    held = constants_of(editable(executor.model), executor.path.parent)
    return {name: array for name, array in held.items() if array.dtype.kind == "f" and array.size}


def quantisers_of(
    executor: Executor,
    feeds: Callable[[Inputs], Values],
    untouched: Callable[[Values], Values],
    runner: Callable[[Executor], Runner],
) -> Quantisers | None:
    """`untouched` runs the file as it is. `runner` makes one like the file's own around another file."""
    nodes = (node for graph in graphs(executor.model.graph) for node in graph.node)
    return _OnnxQuantisers(executor, feeds, untouched, runner) if any(map(is_quantised, nodes)) else None


@dataclass
class _OnnxQuantisers(Quantisers):
    _executor: Executor
    _feeds: Callable[[Inputs], Values]
    _untouched: Callable[[Values], Values]
    _runner: Callable[[Executor], Runner]

    @cached_property
    def _graph(self) -> FloatGraph:
        return FloatGraph(self._executor.model, self._executor.path.parent)

    @cached_property
    def _names(self) -> dict[str, str]:
        """By stored name: the one that the tensor had before ONNX Runtime's quantiser added to it."""
        stored = self._graph.weights
        return {name: name if (old := name.removesuffix(_SUFFIX)) in stored else old for name in stored}

    @cached_property
    def tensors(self) -> Mapping[str, Callable[[], QuantisedTensor]]:
        return {name: partial(self._graph.weight, stored) for stored, name in self._names.items()}

    def keeps_norm(self, tensor: str, source: str, norm: str) -> bool:
        return tensor in self._before_norms

    @cached_property
    def _before_norms(self) -> set[str]:
        norms = (node for node in self._graph.nodes if node.op_type == "BatchNormalization")
        return {self._names[name] for node in norms for name in self._graph.weights_behind(node.input[0])}

    @contextmanager
    def taken_out(self, sources: Mapping[str, Floats], inputs: Inputs) -> Iterator[Unquantised]:
        graph, feeds = self._graph, self._feeds(inputs)
        weights = graph.float_weights(
            {s: sources[name] for s, name in self._names.items() if name in sources}
        )
        with tempfile.TemporaryDirectory() as name:
            folder, costed = Path(name), self._weighted_nodes()
            values = self._simulated(folder / "rounded.onnx", weights, [twin for _, twin, _ in costed], feeds)
            bounds, ranges = self._ranges(values)
            nodes, added = graph.in_float(bounds)
            exact = Executor(graph.save(folder / "exact.onnx", nodes, weights | added))
            layers = []
            for node, twin, read in costed:
                cost = _distance(values[node.output[0]], values[twin.output[0]])
                rounding = ranges[node.output[0]].error if node.output[0] in ranges else 0.0
                layers.append(LayerError(module_path(node), math.hypot(cost, rounding), read))
            # The runtime fuses operators only in an untouched file, so its kernels show in the outputs alone.
            real, plain = self._untouched(feeds), exact.run(feeds, NATIVE)[0]
            kernels = [
                KernelError(
                    "", _distance(x, values[output]), _distance(values[output], plain[output]), x.size
                )
                for output, x in real.items()
                if isinstance(x, np.ndarray) and x.dtype.kind == "f"
            ]
            del values, weights
            yield Unquantised(self._runner(exact), layers, kernels, list(ranges.values()))

    def _weighted_nodes(self) -> list[tuple[NodeProto, NodeProto, tuple[str, ...]]]:
        """Each node that reads quantised weights, a copy that reads the source's, and the weights' names."""
        graph, found = self._graph, []
        for node in graph.nodes:
            if node.op_type in ("DequantizeLinear", "Constant") or len(node.output) > 1:
                continue
            twin, read = NodeProto(), []
            twin.CopyFrom(node)
            twin.name, twin.output[0] = "", node.output[0] + _EXACT
            for place, name in enumerate(node.input):
                maker = graph.makers.get(name)
                name = maker.input[0] if maker and maker.op_type == "DequantizeLinear" else name
                if name in graph.weights:
                    twin.input[place] = name + _EXACT
                    read.append(self._names[name])
                elif (maker := graph.makers.get(name)) and maker.op_type == "DynamicQuantizeLinear":
                    twin.input[place] = maker.input[0]
            found += [(node, twin, tuple(read))] * bool(read)
        return found

    def _simulated(
        self, path: Path, weights: dict[str, Floats], twins: list[NodeProto], feeds: Values
    ) -> Values:
        graph = self._graph
        nodes, added = graph.in_float(None)
        constants = graph.float_weights({}) | added | {name + _EXACT: x for name, x in weights.items()}
        shown = [name for twin in twins for name in (twin.output[0], twin.output[0].removesuffix(_EXACT))]
        shown += [node.input[0] for node in graph.nodes if node.op_type == "QuantizeLinear"]
        graph.save(
            path,
            [*nodes, *twins],
            constants,
            (name for name in shown if name in graph.makers or name.endswith(_EXACT)),
        )
        try:
            return feeds | Session(path, path.parent, optimised=False).run(feeds)
        except Exception as error:  # the runtime's error types share no base
            raise_if_out_of_resources(error)
            raise StepFailed(f"its float form does not run ({error_text(error)})") from error

    def _ranges(self, values: Values) -> tuple[dict[str, Bounds], dict[str, RangeUse]]:
        """By each quantiser's result, the activation folded into it. By its operand, how the range fits."""
        graph, bounds, ranges = self._graph, {}, {}
        for node in graph.nodes:
            if node.op_type == "QuantizeLinear" and (x := values.get(node.input[0])) is not None and x.size:
                grid = graph.grid(node, x.shape)
                low, high = bounds[node.output[0]] = _folded_activation(grid, x)
                where = module_path(graph.maker_behind(node.input[0]))
                x = x if (low, high) == (None, None) else x.clip(low, high)
                ranges[node.input[0]] = RangeUse.of(where, x, grid.scale, *grid.limits)
        return bounds, ranges


def _folded_activation(grid: Grid, x: Floats) -> Bounds:
    """Quantisers drop a ReLU or a clip, since a range that ends there does its work.

    Such a range starts at zero, or has a round width, which calibration hits only by chance.
    """
    if grid.scale.size > 1:
        return None, None
    (low, high), step = map(float, grid.limits), float(grid.scale)
    on_purpose = math.isclose(2 * (high - low), round(2 * (high - low)), rel_tol=1e-6) and high - low < 100
    return (
        round(2 * low) / 2 if (on_purpose or low == 0) and x.min() < low - step else None,
        round(2 * high) / 2 if on_purpose and x.max() > high + step else None,
    )


def _distance(x: Any, y: Any) -> float:
    return measure(Array(x, ""), Array(y, "")).relative
