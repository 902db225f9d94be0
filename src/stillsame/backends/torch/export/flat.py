"""Exporters take and give flat tensors. A model is wrapped to do so, and its export to undo that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from stillsame.backends.adapters import Wrapper
from stillsame.backends.torch import nested
from stillsame.backends.torch.arrays import Copier
from stillsame.backends.torch.quiet import quiet
from stillsame.backends.torch.run import calling
from stillsame.backends.torch.runner import TorchRunner
from stillsame.backends.torch.state.reachable import named_modules
from stillsame.core.capabilities import BindsInputs
from stillsame.core.run import Run
from stillsame.core.runner import NATIVE, Inputs, Plan
from stillsame.core.state import ModelState
from stillsame.core.values import Tree


def input_tensors(model: Any, inputs: Inputs) -> dict[str, torch.Tensor]:
    return nested.tensors(calling.by_name(model, inputs))


class Flat(nn.Module):
    """Other inputs than tensors are fixed as given. Of the outputs, only the tensors are kept."""

    def __init__(self, model: Any, inputs: Inputs) -> None:
        super().__init__()
        self.training = False
        self.model = model
        if not isinstance(model, nn.Module):  # or their weights would be taken for constants
            modules = list(named_modules(model).values())
            inner = {id(child) for module in modules for child in module.children()}
            self.used = nn.ModuleList(module for module in modules if id(module) not in inner)
        output_paths: list[str] = []
        named, paths = calling.by_name(model, inputs), list(input_tensors(model, inputs))
        positional = list(named)[: len(inputs.args)]

        # A closure, because exporters search a module's attributes for tensors, and undo changes to them.
        def call(model: Any, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            new = dict(zip(paths, tensors, strict=True))
            given = nested.mapped(lambda path, leaf: new.get(path, leaf), named)
            keywords = {name: given[name] for name in inputs.kwargs}
            outputs = nested.tensors(model(*(given[name] for name in positional), **keywords))
            output_paths[:] = outputs
            return tuple(outputs.values())

        self._call = call
        self.output_paths: Callable[[], list[str]] = lambda: output_paths

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._call(self.model, tensors)


@dataclass(frozen=True)
class Unflattened(Wrapper, BindsInputs):
    """The runner of a flat model's file, taking the original's inputs and naming its outputs alike."""

    original: TorchRunner
    output_paths: list[str]

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        run = self.inner.run(self.inner_inputs(inputs), plan)
        run.root.inputs = Copier().tree(calling.by_name(self.original.model, inputs))
        if run.root.outputs is not None and len(run.outputs) == len(self.output_paths):
            in_order = sorted(run.outputs, key=lambda path: (len(path), path))  # numbered, in any format
            run.root.outputs = {
                path: run.outputs[numbered]
                for path, numbered in zip(self.output_paths, in_order, strict=True)
            }
        if run.failure is not None and run.failure.where is not None:
            where = run.failure.where.removeprefix("model").removeprefix(".")
            return replace(
                run, failure=replace(run.failure, where=where if where in self.original.modes else None)
            )
        return run

    def model_state(self) -> ModelState:
        with quiet():  # an exported program holds objects that warn when they are copied
            return super().model_state()

    def inner_inputs(self, inputs: Inputs) -> Inputs:
        return Inputs(tuple(input_tensors(self.original.model, inputs).values()))

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        return self.original.call_mistake(inputs, error, rank=rank)

    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        return self.original.edited_inputs(inputs, values)
