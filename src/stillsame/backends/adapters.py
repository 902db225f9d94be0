"""The two ways to a runner that take least code: wrap another one, or give only outputs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.core import capabilities
from stillsame.core.capabilities import DescribesEnvironment, Inspectable, Renamable, Stateful
from stillsame.core.run import ROOT, Call, Failure, Run
from stillsame.core.runner import NATIVE, Inputs, Plan, Runner, RunnerInfo
from stillsame.core.state import ModelState
from stillsame.core.values import Array, Tree
from stillsame.errors import one_line, raise_if_out_of_resources


class OutputsOnly(Runner):
    """For a runtime that takes arrays and gives arrays, and shows nothing between."""

    @abstractmethod
    def outputs(self, inputs: Mapping[str, NDArray[Any]]) -> Mapping[str, NDArray[Any]]:
        """Arguments that were given by position are named "0", "1" and so on. They are copies."""

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        self.info.require(plan)
        given = {**{str(number): value for number, value in enumerate(inputs.args)}, **inputs.kwargs}
        arrays = {name: _copied(value) for name, value in given.items()}
        root = Call(ROOT, self.info.name, None, None, _tree(arrays))
        try:
            root.outputs = _tree(self.outputs(arrays))
        except Exception as error:  # whatever the model raises is a finding about the model
            raise_if_out_of_resources(error)
            return Run(root, Failure(one_line(error), "", self.info.name, None, []))
        return Run(root)


def _copied(value: Any) -> NDArray[Any]:
    return np.array(value.numpy(force=True) if hasattr(value, "detach") else value)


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
