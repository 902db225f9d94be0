"""What the runners of all graphs share: feeding the inputs, and giving outputs the other side's layout."""

from __future__ import annotations

import inspect
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stillsame.backends.channels import Move, moved, output_moves
from stillsame.backends.runtimes.feeds import Binding
from stillsame.backends.runtimes.graph import Port, Values
from stillsame.backends.torch import private
from stillsame.backends.torch.arrays import Copier
from stillsame.backends.torch.files import ExportedRunner
from stillsame.backends.torch.runner import TorchRunner
from stillsame.core.capabilities import BindsInputs, DescribesEnvironment, HasNotes
from stillsame.core.run import ROOT, Arithmetic, Call, Failure, Operator, Run
from stillsame.core.runner import NATIVE, Inputs, Plan, Runner
from stillsame.core.values import Array, Tree, output_name
from stillsame.errors import UsageError, one_line, raise_if_out_of_resources
from stillsame.wording import listing


@dataclass
class _Layout:
    """What had to be moved between channels first and last. The first such run finds it."""

    inputs: list[str] = field(default_factory=list)
    outputs: dict[str, Move] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class GraphRunner(BindsInputs, DescribesEnvironment, HasNotes):
    other: Runner | None = None
    """The model that it is compared with."""
    supply: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    """From the given keywords, makes inputs that only the graph needs."""
    layout: _Layout = field(default_factory=_Layout)

    @property
    @abstractmethod
    def ports(self) -> Sequence[Port]: ...

    @property
    @abstractmethod
    def layer_type(self) -> str: ...

    @abstractmethod
    def execute(self, feeds: Values, plan: Plan) -> tuple[Values, list[Operator]]:
        """The outputs in the graph's order, and the operators if the plan asks for them."""

    def float_type(self, plan: Plan) -> str | None:
        """The dtype of all floating-point inputs under this plan, if not the declared ones."""
        return None

    def arithmetic(self, plan: Plan) -> Arithmetic:
        return Arithmetic()

    def failure(self, error: Exception) -> Failure:
        return Failure(one_line(error), "", self.layer_type, None, [])

    @property
    def input_shapes(self) -> dict[str, list[int | None] | None]:
        return {port.name: port.shape for port in self.ports}

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        self.info.require(plan)
        binding = self._bound(inputs)
        root = Call(ROOT, self.layer_type, None, None, binding.recorded())
        if missing := binding.missing():
            return Run(root, Failure(missing, "", self.layer_type, None, []))
        try:
            outputs, operators = self.execute(binding.feeds(self.float_type(plan)), plan)
        except UsageError:
            raise
        except Exception as error:  # whatever the graph raises is a finding about the graph
            raise_if_out_of_resources(error)
            return Run(root, self.failure(error))
        root.outputs = Copier().tree(OrderedDict(outputs))  # a plain dict would be sorted
        if reordered := binding.reordered():
            root.outputs = self._in_given_layout(root.outputs, inputs, reordered)
        return Run(root, arithmetic=self.arithmetic(plan), operators=operators)

    def _bound(self, inputs: Inputs) -> Binding:
        if self.supply is not None:
            inputs = Inputs(inputs.args, {**self.supply(inputs.kwargs), **inputs.kwargs})
        return Binding.of(inputs, list(self.ports), _parameters(self.other))

    def _in_given_layout(self, outputs: Tree, inputs: Inputs, reordered: list[str]) -> Tree:
        """A converter may move the channels of some outputs and not of others, so the other side tells."""
        if not self.layout.inputs:
            self.layout.inputs = reordered
            if self.other is not None:
                self.layout.outputs, _ = output_moves(outputs, self.other.run(inputs).outputs)
        moves = self.layout.outputs
        return {
            path: moved(leaf, moves[path]) if path in moves and isinstance(leaf, Array) else leaf
            for path, leaf in outputs.items()
        }

    def notes(self, name: str) -> list[str]:
        tensors = [*self.layout.inputs, *map(output_name, self.layout.outputs)]
        return [f"Channels were moved between first and last for {name}, in {listing(tensors)}."] * bool(
            tensors
        )

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        binding = self._bound(inputs)
        return binding.missing() or (binding.wrong_rank() if rank else None)

    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        return self._bound(inputs).edited(values)

    def fitted_to(self, other: Runner) -> Runner:
        return replace(self, other=other, layout=_Layout())


def _parameters(runner: Runner | None) -> tuple[str, ...]:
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
