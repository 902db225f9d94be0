"""The steps of the back-end protocol, for an ONNX file."""

from __future__ import annotations

import inspect
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from stillsame.backends.onnx.feeds import Binding
from stillsame.backends.onnx.graph import declared_shape, module_path, needed_inputs
from stillsame.backends.onnx.runner import Runner
from stillsame.backends.onnx.sessions import error_text
from stillsame.backends.protocol import NATIVE, Inputs, NotApplicable, Plan, Subject
from stillsame.backends.torch import private
from stillsame.backends.torch.arrays import Copier
from stillsame.backends.torch.files import ExportedSubject
from stillsame.backends.torch.subject import TorchSubject
from stillsame.shortage import stop_if_short
from stillsame.trace.inventory import TensorFacts
from stillsame.trace.run import ROOT, Call, Failure, Run
from stillsame.trace.state import Census
from stillsame.trace.values import Tree

LAYER_TYPE = "ONNX graph"
_FAILED_NODE = re.compile(r"while running (\w+) node\. Name:'([^']*)'")
_BAD_INDICES = re.compile(r"indices element out of data bounds|invalid index found")


@dataclass(frozen=True)
class OnnxSubject:
    runner: Runner
    parameters: tuple[str, ...] = ()
    """Those of the model that it is compared with."""
    supply: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    """From the given keywords, makes inputs that only the graph needs."""

    exported = True
    training = False
    is_module = True

    @classmethod
    def of(cls, path: Path) -> OnnxSubject:
        return cls(Runner(path))

    @property
    def dtype(self) -> str | None:
        return self.runner.dtype

    @property
    def modes(self) -> dict[str, bool]:
        return {"": False}

    @property
    def input_shapes(self) -> dict[str, list[int | None] | None]:
        return {value.name: declared_shape(value) for value in needed_inputs(self.runner.model.graph)}

    def _bound(self, inputs: Inputs) -> Binding:
        if self.supply is not None:
            inputs = Inputs(inputs.args, {**self.supply(inputs.kwargs), **inputs.kwargs})
        return Binding.of(inputs, needed_inputs(self.runner.model.graph), self.parameters)

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        if plan.backward:
            raise NotApplicable("an ONNX graph has no backward pass")
        binding = self._bound(inputs)
        root = Call(ROOT, LAYER_TYPE, None, None, binding.recorded())
        feeds = binding.feeds(self.runner.float_type(plan))
        try:
            outputs, operators = self.runner.run(feeds, plan)
        except Exception as error:  # whatever the graph raises is a finding about the graph
            stop_if_short(error)
            return Run(root, self._failure(error))
        root.outputs = Copier().tree(OrderedDict(outputs))  # a plain dict would be sorted
        return Run(root, arithmetic=self.runner.arithmetic(plan), operators=operators)

    def _failure(self, error: Exception) -> Failure:
        named = _FAILED_NODE.search(str(error))
        nodes = (node for node in self.runner.model.graph.node if named and node.name == named[2])
        where = next(map(module_path, nodes), "")
        return Failure(
            error_text(error),
            where,
            named[1] if named and where else LAYER_TYPE,
            None,
            [],
            is_about_indices=bool(_BAD_INDICES.search(str(error))),
        )

    def census(self) -> Census:
        return Census({}, {"": LAYER_TYPE})

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        binding = self._bound(inputs)
        return binding.missing() or (binding.wrong_rank() if rank else None)

    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        return self._bound(inputs).edited(values)

    def fitted_to(self, other: Subject) -> Subject:
        return replace(self, parameters=_parameters(other))

    def still_optimised(self, tensors: list[TensorFacts]) -> list[bool]:
        return [False] * len(tensors)

    def _itself(self, *arguments: Any, **options: Any) -> Subject:
        """A graph keeps nothing between calls, and has no mode, generator or module names to set."""
        return self

    def with_seed(self, seed: int) -> Subject:
        return self

    frozen = renamed = in_eval_mode = after_calls = initialised = _itself

    def sampler(self, inputs: Inputs, *, training: bool) -> NoReturn:
        raise NotApplicable("an ONNX file has no training mode, and no generator that can be watched")

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotApplicable("an ONNX file cannot be trained, moved or saved again")

    inventory = in_train_mode = after_mode_switch = moved = on_second_device = _refuse
    trained = disturbed = fresh = save = load = reopen = deep_copies = _refuse


def _parameters(subject: Subject) -> tuple[str, ...]:
    if isinstance(subject, ExportedSubject):
        return subject.arguments
    if not isinstance(subject, TorchSubject):
        return ()
    model = private.unwrapped(subject.model).forward if subject.is_module else subject.model
    try:
        parameters = inspect.signature(model).parameters.values()
    except (TypeError, ValueError):  # TorchScript and C functions have no signature
        return ()
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
