"""The runner of a Flax or Keras model or a JAX function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from stillsame.backends.jax_keras import attributes, trees, weights
from stillsame.backends.jax_keras.branch import ModelBranch
from stillsame.backends.jax_keras.model import Model
from stillsame.backends.jax_keras.recorder import LayerRecorder, definition, replaced
from stillsame.backends.jax_keras.rng import LayeredRngWatcher
from stillsame.backends.jax_keras.summary import outline_of
from stillsame.backends.torch.branch import attempt
from stillsame.backends.torch.run import calling
from stillsame.core.capabilities import (
    BindsInputs,
    Copyable,
    DescribesEnvironment,
    Inspectable,
    Loaded,
    Renamable,
    SavesItsOwnWay,
    Timed,
    Trainable,
)
from stillsame.core.capabilities.conversion import Axes, Compilation, Converter, Convertible, Export, Format
from stillsame.core.capabilities.rng import RngWatcher
from stillsame.core.capabilities.summary import Outline, Summarisable
from stillsame.core.run import ROOT, Call, Run
from stillsame.core.runner import NATIVE, Inputs, Plan, Runner, RunnerInfo, framework_among
from stillsame.core.state import Attribute, ModelState
from stillsame.core.structure import ModelStructure
from stillsame.core.values import Tree, same_leaf
from stillsame.errors import NotApplicable, NothingToCheck, StepFailed, UsageError, users_mistake

# Unlike any seed that a user would pick, so that a new instance does not repeat the model's own draws.
_BUILD_SEED = 0x5711_5A3E


@dataclass(frozen=True)
class LayeredRunner(
    ModelBranch,
    Inspectable,
    Renamable,
    BindsInputs,
    DescribesEnvironment,
    Timed,
    Trainable,
    SavesItsOwnWay,
    Copyable,
    Convertible,
    Summarisable,
):
    @cached_property
    def info(self) -> RunnerInfo:
        return RunnerInfo(
            framework_among(self.environment()),
            f"a {self.model.library} model",
            self.dtype,
            float64=True,
            layers=True,
            operators=True,
            editable=True,
            backward=True,
            train_mode=True,
            is_module=self.model.is_module,
        )

    @cached_property
    def dtype(self) -> str | None:
        with self.activated() as model:
            return attributes.main_dtype(model.weights())

    @cached_property
    def modes(self) -> dict[str, bool]:
        with self.activated() as model:
            return model.modes()

    @property
    def training(self) -> bool:
        return any(self.modes.values())

    @property
    def whole_format(self) -> str | None:
        return self.model.whole_format

    @property
    def how_to_keep(self) -> str:
        return self.model.how_to_keep

    def environment(self) -> dict[str, str]:
        return {**self.model.versions(), "numpy": np.__version__, **self.model.engine.environment()}

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        run = self._run(inputs, plan)
        if run.failure and not plan.layers:  # only a recorded run knows which layer raised
            placed = self._run(inputs, replace(plan, layers=True)).failure
            return replace(run, failure=placed or run.failure)
        return run

    def _run(self, inputs: Inputs, plan: Plan) -> Run:
        model, dtype = self.model, self.dtype
        with self.restoring() as restored, ExitStack() as stack:
            for pair in plan.edits.attributes:
                attributes.transplant(pair, model, self.shown)
            if self.seed:
                weights.reseed(model, self.seed)
            given = self.prepare(inputs)
            top = model.layers().get("") if model.is_module else None
            kind = "function" if top is None else attributes.layer_type(top)
            source = definition(model.entry if top is None else top)
            root = Call(ROOT, kind, source, None, self._recorded(given))
            recorder = LayerRecorder(root, plan, model.engine, self.shown)
            if plan.layers:
                stack.enter_context(model.hooked(recorder.around))
            watch = stack.enter_context(model.engine.watching(plan, dtype, given, lambda: recorder.running))
            failure = recorder.record(partial(self._forward, watch.inputs, plan))
        after = self._recorded(given) if plan.watch_inputs else {}
        written = {
            path: ROOT for path, leaf in after.items() if not same_leaf(leaf, root.inputs.get(path, leaf))
        }
        return Run(root, failure, restored.changed, watch.arithmetic(), watch.operators, written)

    def _recorded(self, inputs: Inputs) -> Tree:
        return trees.recorded(calling.by_name(self.model.entry, inputs))

    def model_state(self) -> ModelState:
        with self.activated() as model:
            return attributes.take_model_state(model, self.shown)

    def structure(self, optimizer: object = None) -> ModelStructure:
        if optimizer is not None:
            raise UsageError(
                f"optimizer= is for torch, and this is a {self.model.library} model. Leave it out."
            )
        with self.activated() as model:
            return attributes.take_structure(model)

    def outline(self, inputs: Inputs | None) -> Outline:
        run = None if inputs is None else self.run(inputs, Plan(layers=True))
        if (
            inputs
            and run
            and run.failure
            and (mistake := self.call_mistake(inputs, run.failure.error, rank=True))
        ):
            raise UsageError(f"the model cannot be called: {mistake}")
        with self.activated() as model:
            return outline_of(model, run)

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        entry, inputs = self.model.entry, self.model.arranged(inputs)
        mistake = calling.wrong_arguments(entry, inputs, error)
        if mistake is None and rank:
            tensors = trees.map_arrays(trees.as_tensor, inputs)
            return calling.wrong_rank(
                entry, tensors, error, lambda tried: not self._run(tried, NATIVE).failure
            )
        return mistake

    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        inputs = trees.map_arrays(self.model.engine.taken, self.model.arranged(inputs))
        named = calling.by_name(self.model.entry, inputs)
        new = replaced(named, values, self.model.engine)
        positional = [new[name] for name in list(named)[: len(inputs.args)]]
        return Inputs(tuple(positional), {name: new[name] for name in inputs.kwargs})

    def fitted_to(self, other: Runner) -> Runner:
        from stillsame.backends.jax_keras.across import beside  # it builds on this class

        return beside(self, other)

    def renamed(self, names: Mapping[str, str]) -> Runner:
        return replace(self, names=names)

    def with_seed(self, seed: int) -> Runner:
        return replace(self, seed=seed)

    def frozen(self) -> Runner:
        # Copies, since a jitted training step may take over the memory of the arrays that it is given.
        return self.after(
            lambda model: model.put_values([model.engine.taken(w.value) for w in model.weights()])
        )

    def in_eval_mode(self) -> Runner:
        return self.after(lambda model: model.set_mode(training=False))

    def in_train_mode(self) -> Runner:
        return self.after(lambda model: model.set_mode(training=True))

    def after_mode_switch(self) -> Runner:
        modes, training = self.modes, self.training

        def switch(model: Model) -> None:
            model.set_mode(training=not training)
            model.set_mode(training=training)
            model.set_modes(modes)

        return self.after(switch)

    def after_calls(self, inputs: Inputs, calls: int) -> Runner:
        return self.after(lambda model: [self.call(self.prepare(inputs)) for _ in range(calls)])

    @contextmanager
    def rng_watcher(self, inputs: Inputs, *, training: bool) -> Iterator[RngWatcher]:
        if not self.model.is_module:
            raise NotApplicable(
                "a plain function keeps its keys where no seed reaches; pass the model itself"
            )
        with self.restoring():
            attempt(partial(self.model.set_mode, training=training))
            yield LayeredRngWatcher(self, inputs)

    def trained(self, inputs: Inputs, steps: int, *, train_mode: bool, gradients: bool) -> Runner:
        """The weights always move at random: a gradient leaves nothing behind in these models."""
        modes, training, draws = self.modes, self.training, np.random.default_rng(self.seed)

        def train(model: Model) -> None:
            if not any(weight.trainable for weight in model.weights()):
                raise NothingToCheck("the model has no trainable parameters")
            model.set_mode(training=train_mode)
            for _ in range(steps):
                self.call(self.prepare(inputs))
                weights.take_step(model, draws)
            model.set_mode(training=training)
            model.set_modes(modes)

        return self.after(train)

    def disturbed(self, attributes: list[Attribute]) -> Runner:
        def disturb(model: Model) -> None:
            paths = {attribute.path for attribute in attributes}
            held = {weight.path: weight for weight in model.weights() if weight.path in paths}
            weights.scramble(model, held.values())
            for attribute in (attribute for attribute in attributes if attribute.path not in held):
                model.set(
                    attribute.module,
                    attribute.name,
                    trees.mapped(lambda _, leaf: weights.other(leaf), attribute.handle),
                )

        return self.after(disturb)

    def fresh(self, build: Callable[[], object] | None) -> tuple[Runner, bool]:
        with replace(self, seed=_BUILD_SEED).restoring():
            with users_mistake("fresh()", "It must build a model with no arguments."):
                made = self.model.rebuilt() if build is None else build()
            new = None if made is None and build is None else self._other(made, "fresh()")
            is_new = new is not None and not weights.same_weights(self.model, new.model)
        if new is not None and is_new:
            return new, True
        return (self if new is None or made is self.model.given else new).after(weights.scramble), False

    def _other(self, made: object, maker: str) -> LayeredRunner:
        model = attempt(self.model.adopted, made)
        if model is None or not model.is_module:
            raise UsageError(
                f"{maker} returned a {type(made).__name__}. It must return a {self.model.library} model "
                "in the form that the checked one has."
            )
        return LayeredRunner(model, self.reset, seed=self.seed)

    def save(self, how: str | Callable[[Any, Path], object], path: Path) -> Runner:
        if not isinstance(how, str):
            return self.after(lambda model: model.hand_to(lambda given: how(given, model.own_path(path))))
        with self.restoring():
            attempt(self.model.write, how, path)
        return self

    def load(self, file_format: str, path: Path, modes: dict[str, bool]) -> Loaded:
        misfits: list[list[str]] = []

        def load(model: Model) -> None:
            misfits.extend(model.read(file_format, path))
            model.set_modes(modes)

        return Loaded(self.after(load), *misfits)

    def reopen(self, how: str | Callable[[Path], object], path: Path) -> tuple[Runner, bool]:
        modes, opened = self.modes, []

        def reopen(model: Model) -> None:
            made = model.open(how, path) if isinstance(how, str) else how(model.own_path(path))
            opened.append(None if made is model.given else self._other(made, "load(path)"))

        # The user's code may load into the very model that it saved, so it gets a branch.
        loaded_into = replace(self, seed=_BUILD_SEED).after(reopen).with_seed(self.seed)
        if (copy := opened[0]) is None:
            return loaded_into, False
        return copy.after(lambda model: model.set_modes(modes)), True

    def deep_copies(self) -> tuple[Runner, Runner]:
        with self.restoring():
            copy = self._other(attempt(self.model.copied), "deepcopy")
        return replace(copy, original=self), replace(copy, original=self.after(weights.scramble))

    def converter(self) -> Converter:

        return LayeredConverter(self)


@dataclass(frozen=True)
class CompiledLayeredRunner(LayeredRunner):
    """The model through its array library's compiler: `jax.jit`, or `torch.compile` under Keras."""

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
        yield CompiledLayeredRunner(
            **state, compiled=_one_layer(model, how.only) if how.only else model.compiled()
        )

    def after_compiled_call(self, compiled: Runner, inputs: Inputs) -> Runner:
        assert isinstance(compiled, CompiledLayeredRunner)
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
