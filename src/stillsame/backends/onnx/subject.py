"""The steps of the back-end protocol, for an ONNX file."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from stillsame.backends.onnx.feeds import Binding, Naming
from stillsame.backends.onnx.graph import module_path, needed_inputs
from stillsame.backends.onnx.runner import Runner
from stillsame.backends.onnx.sessions import error_text
from stillsame.backends.protocol import NATIVE, Inputs, NotApplicable, Plan, Subject
from stillsame.backends.torch import calling
from stillsame.backends.torch.arrays import Copier
from stillsame.backends.torch.subject import TorchSubject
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
    naming: Naming | None = None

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
    def input_names(self) -> list[str]:
        return [value.name for value in needed_inputs(self.runner.model.graph)]

    def _bound(self, inputs: Inputs) -> Binding:
        return Binding.of(inputs, needed_inputs(self.runner.model.graph), self.naming)

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        if plan.backward:
            raise NotApplicable("an ONNX graph has no backward pass")
        binding = self._bound(inputs)
        root = Call(ROOT, LAYER_TYPE, None, None, binding.recorded())
        feeds = binding.feeds(exact_floats=plan.precision == "float64")
        try:
            outputs, operators = self.runner.run(feeds, plan)
        except Exception as error:  # whatever the graph raises is a finding about the graph
            return Run(root, self._failure(error))
        root.outputs = Copier().tree(outputs)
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
        if isinstance(other, TorchSubject):
            return replace(self, naming=partial(calling.by_name, other.model))
        return self

    def still_optimised(self, tensors: list[TensorFacts]) -> list[bool]:
        return [False] * len(tensors)

    def _itself(self, *arguments: Any, **options: Any) -> Subject:
        """A graph keeps nothing between calls, and has no mode or generator to set."""
        return self

    def with_seed(self, seed: int) -> Subject:
        return self

    frozen = in_eval_mode = after_calls = initialised = _itself

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotApplicable("an ONNX file cannot be trained, moved or saved again")

    inventory = in_train_mode = after_mode_switch = moved = on_second_device = _refuse
    trained = disturbed = fresh = save = load = reopen = deep_copies = _refuse
