"""A graph from torch.ao's FX mode, which quantises and adds with functions where eager mode has modules."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from stillsame.backends.torch.quantised.layer import QuantisedLayer, Step, recast

# Each takes the operands, and drops the scale and zero point of the result.
_IN_FLOAT: dict[str, Callable[..., Any]] = {
    "quantize_per_tensor": lambda x, *_: x,
    "quantized.add": lambda x, y, *_: x + y,
    "quantized.add_relu": lambda x, y, *_: (x + y).relu(),
    "quantized.mul": lambda x, y, *_: x * y,
    "quantized.mul_relu": lambda x, y, *_: (x * y).relu(),
    "quantized.matmul": lambda x, y, *_: x @ y,
}


def _float_form(target: Any) -> Callable[..., Any] | None:
    return _IN_FLOAT.get("quantize_per_tensor" if target is torch.quantize_per_tensor else str(target))


def layer_of(module: nn.Module) -> QuantisedLayer | None:
    nodes = module.graph.nodes if isinstance(module, fx.GraphModule) else ()
    return _Graph(module, ()) if any(_float_form(node.target) for node in nodes) else None


class _Graph(QuantisedLayer):
    module: fx.GraphModule
    owns_children = False
    methods = ()

    def built(self, weights: dict[str, torch.Tensor]) -> nn.Module:
        layer = recast(self.module, nn.Module, {})
        vars(layer)["forward"] = partial(_run, layer, self.module.graph, None)
        return layer

    def show_steps(self, step: Step) -> None:
        vars(self.module)["forward"] = partial(_run, self.module, self.module.graph, step)


def _run(module: nn.Module, graph: fx.Graph, step: Step | None, /, *args: Any, **kwargs: Any) -> Any:
    """In floating point, or as it is if there is a `step` to show each quantised function to."""

    class Interpreter(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            if node.op == "placeholder" and node.target in kwargs:
                return kwargs[str(node.target)]
            undone = node.op == "call_method" and node.target == "dequantize" and step is None
            if (in_float := (lambda x: x) if undone else _float_form(node.target)) is None:
                return super().run_node(node)
            operands, _ = self.fetch_args_kwargs_from_env(node)
            if step is None:
                return in_float(*operands)
            made = super().run_node(node)
            step(
                made,
                in_float(*(x.dequantize() if getattr(x, "is_quantized", False) else x for x in operands)),
            )
            return made

    return Interpreter(module, graph=graph).run(*args)
