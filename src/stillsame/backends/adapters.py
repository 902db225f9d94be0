"""The two ways to a runner that take least code: wrap another one, or give only outputs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.core import capabilities
from stillsame.core.capabilities import BindsInputs, DescribesEnvironment, Inspectable, Renamable, Stateful
from stillsame.core.run import ROOT, Call, Failure, Run
from stillsame.core.runner import NATIVE, Inputs, Plan, Runner, RunnerInfo
from stillsame.core.state import ModelState
from stillsame.core.values import Array, Tree
from stillsame.errors import UsageError, one_line, raise_if_out_of_resources
from stillsame.wording import count, listing


class OutputsOnly(BindsInputs):
    """For a runtime that takes arrays and gives arrays, and shows nothing between.

    A subclass gives `info`, `input_names` and `outputs`, and `close` if it holds a session.
    """

    @property
    @abstractmethod
    def input_names(self) -> Sequence[str]:
        """The inputs that it needs, in the order in which they are given by position."""

    @abstractmethod
    def outputs(self, inputs: Mapping[str, NDArray[Any]]) -> Mapping[str, NDArray[Any]]:
        """By name. The inputs are copies, and all of `input_names` are among them."""

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        self.info.require(plan)
        arrays = {name: _copied(name, value) for name, value in self._by_name(inputs).items()}
        root = Call(ROOT, self.info.name, None, None, _tree(arrays))
        if mistake := self.call_mistake(inputs, "", rank=False):
            return Run(root, Failure(mistake, "", self.info.name, None, []))
        try:
            root.outputs = _tree(self.outputs(arrays))
        except Exception as error:  # whatever the model raises is a finding about the model
            raise_if_out_of_resources(error)
            return Run(root, Failure(one_line(error), "", self.info.name, None, []))
        return Run(root)

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        names = self.input_names
        if len(inputs.args) > len(names):
            return f"it takes {count(len(names), 'input')}, not {len(inputs.args)}. Give {listing(names)}."
        if missing := [name for name in names if name not in self._by_name(inputs)]:
            return f"the inputs lack {listing(missing)}. Give {listing(names)}, by name or in that order."
        return None

    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        edited = {name: leaf.data for name, leaf in values.items() if isinstance(leaf, Array)}
        return Inputs(kwargs={**self._by_name(inputs), **edited})

    def _by_name(self, inputs: Inputs) -> dict[str, Any]:
        given = {**dict(zip(self.input_names, inputs.args, strict=False)), **inputs.kwargs}
        return {name: value for name, value in given.items() if value is not None}


def _copied(name: str, value: Any) -> NDArray[Any]:
    try:
        array = np.array(value.numpy(force=True) if hasattr(value, "detach") else value)
    except (TypeError, ValueError):  # a dtype that NumPy lacks, or rows of unequal length
        array = None
    if array is None or array.dtype.kind not in "biufc":
        raise UsageError(
            f"The input {name} is no array of numbers that NumPy can hold. Pass one, in float32."
        )
    return array


def _tree(arrays: Mapping[str, NDArray[Any]]) -> Tree:
    return {name: Array(np.array(array), array.dtype.name) for name, array in arrays.items()}


@dataclass(frozen=True)
class Wrapper(Inspectable, Renamable, Stateful, DescribesEnvironment):
    """Another runner, whose inputs or outputs a subclass converts in `run`."""

    inner: Runner

    @property
    def info(self) -> RunnerInfo:
        return self.inner.info

    @property
    def modes(self) -> dict[str, bool]:
        return capabilities.modes_of(self.inner)

    def inner_inputs(self, inputs: Inputs) -> Inputs:
        return inputs

    def close(self) -> None:
        self.inner.close()

    def environment(self) -> dict[str, str]:
        return capabilities.environment_of(self.inner)

    def model_state(self) -> ModelState:
        return capabilities.state_of(self.inner)

    def renamed(self, names: Mapping[str, str]) -> Runner:
        return replace(self, inner=self.inner.renamed(names)) if isinstance(self.inner, Renamable) else self

    def with_seed(self, seed: int) -> Runner:
        return replace(self, inner=capabilities.with_seed(self.inner, seed))

    def in_eval_mode(self) -> Runner:
        return replace(self, inner=capabilities.in_eval_mode(self.inner))

    def after_calls(self, inputs: Inputs, calls: int) -> Runner:
        return replace(self, inner=capabilities.after_calls(self.inner, self.inner_inputs(inputs), calls))

    def frozen(self) -> Runner:
        return replace(self, inner=capabilities.frozen(self.inner))
