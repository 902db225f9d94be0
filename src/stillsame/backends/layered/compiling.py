"""The model through its array library's compiler: `jax.jit`, or `torch.compile` under Keras."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from stillsame.backends.conversion import Axes, Compilation, Export, Format
from stillsame.backends.layered import trees
from stillsame.backends.layered.model import Model
from stillsame.backends.layered.subject import LayeredSubject
from stillsame.backends.protocol import NATIVE, Inputs, NotApplicable, Plan, StepFailed, Subject
from stillsame.backends.torch import calling
from stillsame.trace.run import Run


@dataclass(frozen=True)
class Compiled(LayeredSubject):
    compiled: Callable[[Inputs], Any] | None = None
    _refusals: list[StepFailed] = field(default_factory=list)

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        self._refusals.clear()
        run = super().run(inputs, plan)
        if self._refusals:
            raise self._refusals[0]
        return run

    def _forward(self, inputs: Inputs, plan: Plan) -> Any:
        if self.compiled is None or plan.layers or plan.precision != "native" or plan.edits.slots:
            return super()._forward(inputs, plan)
        try:
            return self.compiled(inputs)
        except StepFailed as refusal:  # the compiler's own trouble is no finding about the model
            self._refusals.append(refusal)
            raise


@dataclass(frozen=True)
class LayeredConverter:
    subject: LayeredSubject
    is_compiled = False

    @property
    def compiler(self) -> str:
        return self.subject.model.engine.compiler

    def uncompiled(self) -> Subject:
        return self.subject

    @contextmanager
    def compiled(self, how: Compilation) -> Iterator[Subject]:
        model = self.subject.model
        state = {f.name: getattr(self.subject, f.name) for f in fields(LayeredSubject)}
        yield Compiled(**state, compiled=_one_layer(model, how.only) if how.only else model.compiled())

    def after_compiled_call(self, compiled: Subject, inputs: Inputs) -> Subject:
        assert isinstance(compiled, Compiled)
        called = compiled.after(lambda model: compiled.call(compiled.prepare(inputs)))
        return replace(self.subject, state=called.state)

    def exported(self, file_format: Format, inputs: Inputs, axes: Axes, folder: Path) -> Export:
        raise NotApplicable(f"the exporter is for torch modules, and this is {self.subject.model.library}")

    def input_names(self, inputs: Inputs) -> Sequence[str]:
        model = self.subject.model
        names = calling.by_name(model.entry, model.arranged(inputs))
        return [path for name in names for path, _ in trees.leaves({name: None})]


def _one_layer(model: Model, only: str) -> Callable[[Inputs], Any]:
    def around(path: str, layer: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if path != only:
            return function(*args, **kwargs)
        staged = model.engine.compiled(lambda _, given: function(*given.args, **given.kwargs))
        return staged((), Inputs(args, kwargs))

    def call(inputs: Inputs) -> Any:
        with model.hooked(around):
            return model.call(inputs)

    return call
