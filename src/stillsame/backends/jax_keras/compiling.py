"""The model through its array library's compiler: `jax.jit`, or `torch.compile` under Keras."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.model import Model
from stillsame.backends.jax_keras.runner import LayeredRunner
from stillsame.backends.torch.run import calling
from stillsame.core.capabilities.conversion import Axes, Compilation, Export, Format
from stillsame.core.run import Run
from stillsame.core.runner import NATIVE, Inputs, Plan, Runner
from stillsame.errors import NotApplicable, StepFailed


@dataclass(frozen=True)
class Compiled(LayeredRunner):
    compiled: Callable[[Inputs], Any] | None = None
    _refusals: list[StepFailed] = field(default_factory=list)

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        self._refusals.clear()
        run = super().run(inputs, plan)
        if self._refusals:
            raise self._refusals[0]
        return run

    def _forward(self, inputs: Inputs, plan: Plan) -> Any:
        if self.compiled is None or plan.layers or plan.precision != "native" or plan.edits.attributes:
            return super()._forward(inputs, plan)
        try:
            return self.compiled(inputs)
        except StepFailed as refusal:  # the compiler's own trouble is no finding about the model
            self._refusals.append(refusal)
            raise


@dataclass(frozen=True)
class LayeredConverter:
    runner: LayeredRunner
    is_compiled = False

    @property
    def compiler(self) -> str:
        return self.runner.model.engine.compiler

    def uncompiled(self) -> Runner:
        return self.runner

    @contextmanager
    def compiled(self, how: Compilation) -> Iterator[Runner]:
        model = self.runner.model
        state = {f.name: getattr(self.runner, f.name) for f in fields(LayeredRunner)}
        yield Compiled(**state, compiled=_one_layer(model, how.only) if how.only else model.compiled())

    def after_compiled_call(self, compiled: Runner, inputs: Inputs) -> Runner:
        assert isinstance(compiled, Compiled)
        called = compiled.after(lambda model: compiled.call(compiled.prepare(inputs)))
        return replace(self.runner, state=called.state)

    def exported(self, file_format: Format, inputs: Inputs, axes: Axes, folder: Path) -> Export:
        raise NotApplicable(f"the exporter is for torch modules, and this is {self.runner.model.library}")

    def input_names(self, inputs: Inputs) -> Sequence[str]:
        model = self.runner.model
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
