"""The runner of a model in another interpreter. Each step is handed on to the worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from stillsame.backends.remote import messages, operators
from stillsame.backends.remote.link import HERE, RemoteHandle, RemoteObject, WorkerLink
from stillsame.backends.remote.summary import outline_of
from stillsame.backends.torch.run import calling
from stillsame.core.capabilities import (
    BindsInputs,
    Copyable,
    DescribesEnvironment,
    Inspectable,
    Loaded,
    Movable,
    OnSecondDevice,
    Renamable,
    Saveable,
    Trainable,
    after_calls,
    rng,
)
from stillsame.core.capabilities.conversion import Axes, Compilation, Converter, Convertible, Export, Format
from stillsame.core.capabilities.rng import Dropout, Event, RngPlan, RngSample, RngSite, RngStep, RngWatcher
from stillsame.core.capabilities.summary import Outline, Summarisable
from stillsame.core.run import Run
from stillsame.core.runner import NATIVE, Inputs, Plan, Runner, RunnerInfo, framework_among
from stillsame.core.state import Attribute, Definition, Method, ModelState
from stillsame.core.structure import ModelStructure
from stillsame.core.values import Tree
from stillsame.errors import NotApplicable
from stillsame.portable import parcels


@dataclass(frozen=True, eq=False)
class RemoteRunner(
    Inspectable,
    Renamable,
    BindsInputs,
    DescribesEnvironment,
    Trainable,
    Saveable,
    Copyable,
    Movable,
    Convertible,
    Summarisable,
):
    """The target's `fresh`, `reset`, `save` and `load` stay in the worker, which calls its own."""

    link: WorkerLink
    state: RemoteHandle
    dtype: str | None
    module_modes: dict[str, bool]
    is_module: bool
    is_compiled: bool
    exported: bool
    seed: int = 0
    names: dict[str, str] | None = None
    inputs_made_for: str | None = None

    @classmethod
    def of(cls, link: WorkerLink, facts: dict[str, Any], seed: int = 0) -> RemoteRunner:
        return cls(
            link,
            RemoteHandle(link.process, facts.pop("number")),
            module_modes=facts.pop("modes"),
            **facts,
            seed=seed,
        )

    def ask(self, activity: str, step: str, **arguments: Any) -> Any:
        runner = {"number": self.state.number, "seed": self.seed, "names": self.names}
        return self.link.process.ask(
            activity, step, {**runner, "inputs_made_for": self.inputs_made_for}, arguments
        )

    def session(self, activity: str, step: str, **arguments: Any) -> RemoteObject:
        handle = RemoteHandle(self.link.process, self.ask(activity, step, **arguments))
        return RemoteObject(handle, partial(self.ask, activity, "go_on"))

    def leading_to(self, facts: dict[str, Any]) -> RemoteRunner:
        other = RemoteRunner.of(self.link, facts, self.seed)
        made_for = self.inputs_made_for or (self.dtype if other.dtype != self.dtype else None)
        return replace(other, names=self.names, inputs_made_for=made_for)

    def _after(self, activity: str, step: str, **arguments: Any) -> RemoteRunner:
        return self.leading_to(self.ask(activity, step, **arguments))

    def outline(self, inputs: Inputs | None) -> Outline:
        return outline_of(self, inputs)

    def environment(self) -> dict[str, str]:
        return dict(self.ask("describing its environment", "environment"))

    @cached_property
    def info(self) -> RunnerInfo:
        return RunnerInfo(
            framework_among(self.environment()),
            dtype=self.dtype,
            float64=True,
            layers=True,
            operators=True,
            editable=not self.exported,
            backward=True,
            exported=self.exported,
            train_mode=not self.exported,
            is_module=self.is_module,
        )

    @property
    def modes(self) -> dict[str, bool]:
        return self.module_modes

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        self.info.require(plan)
        if plan.operators:
            return operators.run_with_operators(partial(self._run, inputs), plan, self._epsilons)
        return self._run(inputs, plan)

    @cached_property
    def _epsilons(self) -> dict[str, Attribute]:
        return operators.epsilons_in(self.model_state())

    def _run(self, inputs: Inputs, plan: Plan) -> Run:
        activity = "running the model" + " in float64" * (plan.precision == "float64")
        answer = self.ask(
            activity, "run", inputs=self.link.sent(inputs), plan=messages.of_plan(plan, self.link)
        )
        return messages.to_run(answer, self.link)

    def model_state(self) -> ModelState:
        answer = self.ask("listing the model's state", "model_state")
        return replace(messages.to_model_state(answer, self.link, self.state, self.names), code=self._code)

    def _code(self, path: str, method: Method) -> list[Definition]:
        return [Definition(*one) for one in self.ask("reading the source", "code", path=path, method=method)]

    def structure(self, optimizer: object = None) -> ModelStructure:
        return messages.to_structure(self.ask("listing the layers", "structure"))

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        def forward() -> None:
            """Only its signature is read."""

        forward.__signature__ = self.link.signature  # type: ignore[attr-defined]
        model = forward if self.link.signature is not None else None
        mistake = calling.wrong_arguments(model, inputs, error)
        if mistake is None and rank:
            return calling.wrong_rank(model, inputs, error, lambda tried: not self.run(tried).failure)
        return mistake

    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        edited = self.ask(
            "changing the inputs",
            "edited_inputs",
            inputs=self.link.sent(inputs),
            values=messages.of_tree(values),
        )
        return self.link.received(edited)

    def fitted_to(self, other: Runner) -> Runner:
        return self if other.info.dtype == self.dtype else replace(self, inputs_made_for=other.info.dtype)

    def renamed(self, names: Mapping[str, str]) -> Runner:
        return replace(self, names=dict(names))

    def with_seed(self, seed: int) -> Runner:
        return replace(self, seed=seed)

    def frozen(self) -> Runner:
        return self  # nothing but our own steps reaches it

    def in_eval_mode(self) -> Runner:
        return self._after("switching to eval mode", "in_mode", train_mode=False) if self.training else self

    def in_train_mode(self) -> Runner:
        if all(self.modes.values()):
            return self
        return self._after("switching to training mode", "in_mode", train_mode=True)

    def after_mode_switch(self) -> Runner:
        return self._after("switching modes", "after_mode_switch", modes=self.modes)

    def moved(self, how: Literal["device", "dtype"]) -> Runner:
        return self._after(f"moving the model to another {how}", "moved", how=how)

    def on_second_device(self) -> tuple[OnSecondDevice, bool]:
        raise NotApplicable("with --python the model is not run on a second device")

    def after_calls(self, inputs: Inputs, calls: int) -> Runner:
        return self._after("running the model", "after_calls", inputs=self.link.sent(inputs), calls=calls)

    @contextmanager
    def rng_watcher(self, inputs: Inputs, *, training: bool) -> Iterator[RngWatcher]:
        given = self.link.sent(inputs)
        yield RemoteRngWatcher(
            self.session("watching the model's draws", "open_sampler", inputs=given, training=training)
        )

    def trained(self, inputs: Inputs, steps: int, *, train_mode: bool, gradients: bool) -> Runner:
        how = {"steps": steps, "train_mode": train_mode, "gradients": gradients, "modes": self.modes}
        return self._after("training the model", "trained", inputs=self.link.sent(inputs), **how)

    def disturbed(self, attributes: list[Attribute]) -> Runner:
        return self._after(
            "changing unsaved tensors", "disturbed", paths=[attribute.path for attribute in attributes]
        )

    def fresh(self, build: Callable[[], object] | None) -> tuple[Runner, bool]:
        facts, is_new = self.ask("building a new instance", "fresh")
        return self.leading_to(facts), is_new

    def save(self, how: str | Callable[[Any, Path], object], path: Path) -> Runner:
        facts = self.ask("saving the model", "save", file_format=_format(how), path=str(path))
        return self if facts is None else self.leading_to(facts)

    def load(self, file_format: str, path: Path, modes: dict[str, bool]) -> Loaded:
        facts, *misfits = self.ask(
            "loading a checkpoint", "load", file_format=file_format, path=str(path), modes=modes
        )
        return Loaded(self.leading_to(facts), *misfits)

    def with_weights(self, tensors: Mapping[str, Any]) -> Loaded:
        facts, *misfits = self.ask(
            "loading the weights", "with_weights", parcel=parcels.packed(HERE, tensors, [])
        )
        return Loaded(self.leading_to(facts), *misfits)

    def reopen(self, how: str | Callable[[Path], object], path: Path) -> tuple[Runner, bool]:
        facts, is_new = self.ask(
            "loading the model", "reopen", file_format=_format(how), path=str(path), modes=self.modes
        )
        return self.leading_to(facts), is_new

    def deep_copies(self) -> tuple[Runner, Runner]:
        copy, beside_changed = self.ask("copying the model", "deep_copies")
        return self.leading_to(copy), self.leading_to(beside_changed)

    def converter(self) -> Converter:
        return RemoteConverter(self)


def _format(how: object) -> str | None:
    return how if isinstance(how, str) else None


@dataclass(frozen=True)
class RemoteConverter:
    """Compiling in the worker, which is Gluon's `hybridize`. Nothing is exported there."""

    runner: RemoteRunner
    compiler = "hybridize"

    @property
    def is_compiled(self) -> bool:
        return self.runner.is_compiled

    def uncompiled(self) -> Runner:
        return self._compiled(active=False, only=None) or self.runner

    @contextmanager
    def compiled(self, how: Compilation) -> Iterator[Runner]:
        compiled = self._compiled(active=True, only=how.only)
        if compiled is None and how.only is None:
            raise NotApplicable("the model holds no HybridBlock")
        yield compiled or self.uncompiled()

    def _compiled(self, **how: object) -> Runner | None:
        facts = self.runner.ask("compiling the model", "compiled", **how)
        return None if facts is None else self.runner.leading_to(facts)

    def after_compiled_call(self, compiled: Runner, inputs: Inputs) -> Runner:
        called = after_calls(compiled, inputs, 1)
        assert isinstance(called, RemoteRunner)
        return called.converter().uncompiled()

    def exported(self, file_format: Format, inputs: Inputs, axes: Axes, folder: Path) -> Export:
        raise NotApplicable("with --python the model is not exported; export it there, and compare the file")

    def input_names(self, inputs: Inputs) -> Sequence[str]:
        signature = self.runner.link.signature
        parameters = signature.parameters.values() if signature else ()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return [*(names[i] if i < len(names) else f"[{i}]" for i in range(len(inputs.args))), *inputs.kwargs]


@dataclass
class RemoteRngWatcher:
    """Watches the worker's random draws, for the `seeding` and `cost` checks."""

    session: RemoteObject
    outermost: RngSite = RngSite("the model", "", 0)  # noqa: RUF009 (frozen)
    """Where compiling is charged to: the worker counts it, and does not see whose it is."""

    def sample(self, take: RngPlan) -> RngSample:
        answer = self.session.ask("sample", {**asdict(take), "steered": list(take.steered)})
        steps = [
            RngStep(RngSite(**site), None, given, result) for site, given, result in answer.get("steps", ())
        ]
        self.outermost = steps[-1].site if steps else self.outermost
        return RngSample(
            messages.Trees()(answer["result"]),
            [Event(**_with_site(event)) for event in answer.get("events", ())],
            [Dropout(**_with_site(dropout)) for dropout in answer.get("dropouts", ())],
            steps if take.steps else [],
            answer.get("compiled", False),
        )

    def mark(self) -> None:
        self.session.ask("mark")

    def compilations(self, calls: int) -> list[list[rng.Recompilation]]:
        return [
            [rng.Recompilation(self.outermost, None)] * n for n in self.session.ask("compilations", calls)
        ]


def _with_site(facts: dict[str, Any]) -> dict[str, Any]:
    return {**facts, "site": RngSite(**facts["site"])}
