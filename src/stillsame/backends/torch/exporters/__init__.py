"""Compiles and exports a PyTorch model, on a branch of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from stillsame.backends import subject_for
from stillsame.backends.conversion import Axes, Compilation, Export, Format
from stillsame.backends.protocol import Inputs, StepFailed, Subject
from stillsame.backends.torch import calling, nested, private
from stillsame.backends.torch.exporters import dynamo, formats
from stillsame.backends.torch.exporters.compiling import Compiled, Compiler
from stillsame.backends.torch.exporters.fakes import lasting_fakes
from stillsame.backends.torch.exporters.flat import Flat, Unflattened, input_tensors
from stillsame.backends.torch.noise import quiet, reason_of
from stillsame.backends.torch.subject import TorchSubject
from stillsame.errors import UsageError
from stillsame.shortage import stop_if_short


@dataclass(frozen=True)
class TorchConverter:
    subject: TorchSubject

    def __post_init__(self) -> None:
        private.WRAPPERS.require()

    @property
    def is_compiled(self) -> bool:
        return bool(self._own_compilers())

    def _own_compilers(self) -> dict[str, dynamo.Settings]:
        with self.subject.worn():
            return dynamo.compiled_parts(self.subject.model)

    def uncompiled(self) -> TorchSubject:
        return Compiled.like(self.subject, Compiler({})) if self.is_compiled else self.subject

    @contextmanager
    def compiled(self, how: Compilation) -> Iterator[Subject]:
        parts = self._own_compilers() or {"": dynamo.Settings()}
        if how.only is not None:
            parts = {how.only: dynamo.settings_at(how.only, parts)}
        if how.last_stage is not None:
            parts = {path: dynamo.Settings(how.last_stage, s.dynamic) for path, s in parts.items()}
        with private.forgotten_afterwards():
            yield Compiled.like(self.subject, Compiler(parts, how.without))

    def after_compiled_call(self, compiled: Subject, inputs: Inputs) -> Subject:
        assert isinstance(compiled, Compiled)

        def call(model: object) -> None:
            given = self.subject.prepare(inputs)
            with torch.no_grad(), compiled.compiler.installed(compiled.model):
                compiled.model(*given.args, **given.kwargs)

        return self.subject.after(call)

    def exported(self, file_format: Format, inputs: Inputs, axes: Axes, folder: Path) -> Export:
        exporter = formats.EXPORTERS[file_format]
        exporter.require_packages()
        private.FAKES.require()
        path, flat, refusals = folder / exporter.file_name, [], []
        fakes: list[str] = []

        def export(model: Any) -> None:
            given = self.subject.prepare(inputs)
            bare = dynamo.bare(model)
            flat.append(Flat(bare, given))
            tensors = input_tensors(bare, given)
            example = tuple(tensor.detach().clone() for tensor in tensors.values())
            try:
                with quiet(), torch.no_grad(), private.forgotten_afterwards(), Compiler({}).installed(bare):
                    exporter.write(flat[0], example, [axes.get(name, ()) for name in tensors], path)
            except Exception as error:  # exporters raise anything at all
                stop_if_short(error)
                refusals.append(f"{exporter.name} refuses the model: {reason_of(error)}")
            fakes.extend(lasting_fakes(model, lambda: self.subject.call(inputs)))

        afterwards = self.subject.after(export)
        if refusals:
            return Export(afterwards, fakes, None, refusals[0])
        try:
            with quiet():
                opened = subject_for(path, "the exported file").fitted_to(self.subject)
        except (UsageError, StepFailed) as error:
            stop_if_short(error)
            why = str(error).replace(str(path), path.name)
            return Export(afterwards, fakes, None, f"what {exporter.name} wrote does not load: {why}")
        return Export(
            afterwards, fakes, cast(Subject, Unflattened(opened, self.subject, flat[0].output_paths()))
        )

    def input_names(self, inputs: Inputs) -> list[str]:
        return [next(nested.leaves({name: 0}))[0] for name in calling.by_name(self.subject.model, inputs)]
