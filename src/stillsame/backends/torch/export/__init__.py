"""Compiles and exports a PyTorch model, on a branch of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stillsame.backends.registry import runner_for
from stillsame.backends.torch import nested, private
from stillsame.backends.torch.export import dynamo, formats
from stillsame.backends.torch.export.compiling import CompiledRunner, Compiler
from stillsame.backends.torch.export.flat import Flat, Unflattened, input_tensors
from stillsame.backends.torch.export.formats import lasting_fakes
from stillsame.backends.torch.quiet import quiet, reason_of
from stillsame.backends.torch.run import calling
from stillsame.backends.torch.runner import TorchRunner
from stillsame.core.capabilities import fitted_to
from stillsame.core.capabilities.conversion import Axes, Compilation, Export, Format
from stillsame.core.runner import Inputs, Runner
from stillsame.errors import StepFailed, UsageError, raise_if_out_of_resources


@dataclass(frozen=True)
class TorchConverter:
    runner: TorchRunner

    def __post_init__(self) -> None:
        private.WRAPPERS.require()

    @property
    def is_compiled(self) -> bool:
        return bool(self._own_compilers())

    def _own_compilers(self) -> dict[str, dynamo.Settings]:
        with self.runner.activated():
            return dynamo.compiled_parts(self.runner.model)

    def uncompiled(self) -> TorchRunner:
        return CompiledRunner.like(self.runner, Compiler({})) if self.is_compiled else self.runner

    @contextmanager
    def compiled(self, how: Compilation) -> Iterator[Runner]:
        parts = self._own_compilers() or {"": dynamo.Settings()}
        if how.only is not None:
            parts = {how.only: dynamo.settings_at(how.only, parts)}
        if how.last_stage is not None:
            parts = {path: dynamo.Settings(how.last_stage, s.dynamic) for path, s in parts.items()}
        with private.forgotten_afterwards():
            yield CompiledRunner.like(self.runner, Compiler(parts, how.without))

    def after_compiled_call(self, compiled: Runner, inputs: Inputs) -> Runner:
        assert isinstance(compiled, CompiledRunner)

        def call(model: object) -> None:
            given = self.runner.prepare(inputs)
            with torch.no_grad(), compiled.compiler.installed(compiled.model):
                compiled.model(*given.args, **given.kwargs)

        return self.runner.after(call)

    def exported(self, file_format: Format, inputs: Inputs, axes: Axes, folder: Path) -> Export:
        exporter = formats.EXPORTERS[file_format]
        exporter.require_packages()
        private.FAKES.require()
        path, flat, refusals = folder / exporter.file_name, [], []
        fakes: list[str] = []

        def export(model: Any) -> None:
            given = self.runner.prepare(inputs)
            bare = dynamo.bare(model)
            flat.append(Flat(bare, given))
            tensors = input_tensors(bare, given)
            example = tuple(tensor.detach().clone() for tensor in tensors.values())
            try:
                with quiet(), torch.no_grad(), private.forgotten_afterwards(), Compiler({}).installed(bare):
                    exporter.write(flat[0], example, [axes.get(name, ()) for name in tensors], path)
            except Exception as error:  # exporters raise anything at all
                raise_if_out_of_resources(error)
                refusals.append(f"{exporter.name} refuses the model: {reason_of(error)}")
            fakes.extend(lasting_fakes(model, lambda: self.runner.call(inputs)))

        afterwards = self.runner.after(export)
        if refusals:
            return Export(afterwards, fakes, None, refusals[0])
        try:
            with quiet():
                opened = fitted_to(runner_for(path, "the exported file"), self.runner)
        except (UsageError, StepFailed) as error:
            raise_if_out_of_resources(error)
            why = str(error).replace(str(path), path.name)
            return Export(afterwards, fakes, None, f"what {exporter.name} wrote does not load: {why}")
        return Export(afterwards, fakes, Unflattened(opened, self.runner, flat[0].output_paths()))

    def input_names(self, inputs: Inputs) -> list[str]:
        return [next(nested.leaves({name: 0}))[0] for name in calling.by_name(self.runner.model, inputs)]
