"""The runner of an ONNX file."""

from __future__ import annotations

import inspect
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stillsame.backends.runtimes.onnx.executor import Executor
from stillsame.backends.runtimes.onnx.feeds import Binding
from stillsame.backends.runtimes.onnx.graph import declared_shape, module_path, needed_inputs
from stillsame.backends.runtimes.onnx.sessions import error_text
from stillsame.backends.torch import private
from stillsame.backends.torch.arrays import Copier
from stillsame.backends.torch.files import ExportedRunner
from stillsame.backends.torch.runner import TorchRunner
from stillsame.core.capabilities import BindsInputs, DescribesEnvironment, this_python
from stillsame.core.run import ROOT, Call, Failure, Run
from stillsame.core.runner import NATIVE, Inputs, Plan, Runner, RunnerInfo
from stillsame.core.values import Tree
from stillsame.errors import raise_if_out_of_resources

LAYER_TYPE = "ONNX graph"
_FAILED_NODE = re.compile(r"while running (\w+) node\. Name:'([^']*)'")
_BAD_INDICES = re.compile(r"indices element out of data bounds|invalid index found")


@dataclass(frozen=True)
class OnnxRunner(BindsInputs, DescribesEnvironment):
    executor: Executor
    parameters: tuple[str, ...] = ()
    """Those of the model that it is compared with."""
    supply: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    """From the given keywords, makes inputs that only the graph needs."""

    @property
    def info(self) -> RunnerInfo:
        return RunnerInfo(
            "onnx", "an ONNX file", self.executor.dtype, float64=True, operators=True, exported=True
        )

    def environment(self) -> dict[str, str]:
        return {**this_python("onnx", "onnxruntime"), "device": "cpu"}

    @classmethod
    def of(cls, path: Path) -> OnnxRunner:
        return cls(Executor(path))

    @property
    def input_shapes(self) -> dict[str, list[int | None] | None]:
        return {value.name: declared_shape(value) for value in needed_inputs(self.executor.model.graph)}

    def _bound(self, inputs: Inputs) -> Binding:
        if self.supply is not None:
            inputs = Inputs(inputs.args, {**self.supply(inputs.kwargs), **inputs.kwargs})
        return Binding.of(inputs, needed_inputs(self.executor.model.graph), self.parameters)

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        self.info.require(plan)
        binding = self._bound(inputs)
        root = Call(ROOT, LAYER_TYPE, None, None, binding.recorded())
        feeds = binding.feeds(self.executor.float_type(plan))
        try:
            outputs, operators = self.executor.run(feeds, plan)
        except Exception as error:  # whatever the graph raises is a finding about the graph
            raise_if_out_of_resources(error)
            return Run(root, self._failure(error))
        root.outputs = Copier().tree(OrderedDict(outputs))  # a plain dict would be sorted
        return Run(root, arithmetic=self.executor.arithmetic(plan), operators=operators)

    def _failure(self, error: Exception) -> Failure:
        named = _FAILED_NODE.search(str(error))
        nodes = (node for node in self.executor.model.graph.node if named and node.name == named[2])
        where = next(map(module_path, nodes), "")
        return Failure(
            error_text(error),
            where,
            named[1] if named and where else LAYER_TYPE,
            None,
            [],
            is_about_indices=bool(_BAD_INDICES.search(str(error))),
        )

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        binding = self._bound(inputs)
        return binding.missing() or (binding.wrong_rank() if rank else None)

    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        return self._bound(inputs).edited(values)

    def fitted_to(self, other: Runner) -> Runner:
        return replace(self, parameters=_parameters(other))


def _parameters(runner: Runner) -> tuple[str, ...]:
    if isinstance(runner, ExportedRunner):
        return runner.arguments
    if not isinstance(runner, TorchRunner):
        return ()
    model = private.unwrapped(runner.model).forward if runner.info.is_module else runner.model
    try:
        parameters = inspect.signature(model).parameters.values()
    except (TypeError, ValueError):  # TorchScript and C functions have no signature
        return ()
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
