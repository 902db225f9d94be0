"""The steps of the back-end protocol, each handed on to the worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from stillsame.backends.conversion import Converter
from stillsame.backends.draws import Sampler
from stillsame.backends.foreign import messages, operators
from stillsame.backends.foreign.link import HERE, Link, Session, Ticket
from stillsame.backends.foreign.sampler import ForeignSampler
from stillsame.backends.protocol import NATIVE, Inputs, Loaded, NotApplicable, OnSecondDevice, Plan, Subject
from stillsame.backends.torch import calling
from stillsame.trace.inventory import Inventory, TensorFacts
from stillsame.trace.run import Run
from stillsame.trace.state import Census, Slot, in_training
from stillsame.trace.values import Tree
from stillsame.worker import parcels


@dataclass(frozen=True, eq=False)
class ForeignSubject:
    """The target's `fresh`, `reset`, `save` and `load` stay in the worker, which calls its own."""

    link: Link
    state: Ticket
    dtype: str | None
    modes: dict[str, bool]
    is_module: bool
    is_compiled: bool
    exported: bool
    seed: int = 0
    names: dict[str, str] | None = None
    inputs_made_for: str | None = None

    @classmethod
    def of(cls, link: Link, facts: dict[str, Any], seed: int = 0) -> ForeignSubject:
        return cls(link, Ticket(link.process, facts.pop("number")), **facts, seed=seed)

    def ask(self, activity: str, step: str, **arguments: Any) -> Any:
        subject = {"number": self.state.number, "seed": self.seed, "names": self.names}
        return self.link.process.ask(
            activity, step, {**subject, "inputs_made_for": self.inputs_made_for}, arguments
        )

    def session(self, activity: str, step: str, **arguments: Any) -> Session:
        ticket = Ticket(self.link.process, self.ask(activity, step, **arguments))
        return Session(ticket, partial(self.ask, activity, "go_on"))

    def leading_to(self, facts: dict[str, Any]) -> ForeignSubject:
        other = ForeignSubject.of(self.link, facts, self.seed)
        made_for = self.inputs_made_for or (self.dtype if other.dtype != self.dtype else None)
        return replace(other, names=self.names, inputs_made_for=made_for)

    def _after(self, activity: str, step: str, **arguments: Any) -> ForeignSubject:
        return self.leading_to(self.ask(activity, step, **arguments))

    @property
    def training(self) -> bool:
        return in_training(self.modes)

    def environment(self) -> dict[str, str]:
        """Library versions, the device and numeric flags."""
        return dict(self.ask("describing its environment", "environment"))

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        if plan.operators:
            return operators.run_with_operators(partial(self._run, inputs), plan, self._epsilons)
        return self._run(inputs, plan)

    @cached_property
    def _epsilons(self) -> dict[str, Slot]:
        return operators.epsilons_in(self.census())

    def _run(self, inputs: Inputs, plan: Plan) -> Run:
        activity = "running the model" + " in float64" * (plan.precision == "float64")
        answer = self.ask(
            activity, "run", inputs=self.link.sent(inputs), plan=messages.of_plan(plan, self.link)
        )
        return messages.to_run(answer, self.link)

    def census(self) -> Census:
        return messages.to_census(
            self.ask("listing the model's state", "census"), self.link, self.state, self.names
        )

    def inventory(self, optimizer: object = None) -> Inventory:
        return messages.to_inventory(self.ask("listing the layers", "inventory"))

    def still_optimised(self, tensors: list[TensorFacts]) -> list[bool]:
        return [False] * len(tensors)  # no optimizer is ever given to the worker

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

    def fitted_to(self, other: Subject) -> Subject:
        return self if other.dtype == self.dtype else replace(self, inputs_made_for=other.dtype)

    def renamed(self, names: Mapping[str, str]) -> Subject:
        return replace(self, names=dict(names))

    def with_seed(self, seed: int) -> Subject:
        return replace(self, seed=seed)

    def frozen(self) -> Subject:
        return self  # nothing but our own steps reaches it

    def in_eval_mode(self) -> Subject:
        return self._after("switching to eval mode", "in_mode", train_mode=False) if self.training else self

    def in_train_mode(self) -> Subject:
        if all(self.modes.values()):
            return self
        return self._after("switching to training mode", "in_mode", train_mode=True)

    def after_mode_switch(self) -> Subject:
        return self._after("switching modes", "after_mode_switch", modes=self.modes)

    def moved(self, how: Literal["device", "dtype"]) -> Subject:
        return self._after(f"moving the model to another {how}", "moved", how=how)

    def on_second_device(self) -> tuple[OnSecondDevice, bool]:
        raise NotApplicable("with --python the model is not run on a second device")

    def after_calls(self, inputs: Inputs, calls: int) -> Subject:
        return self._after("running the model", "after_calls", inputs=self.link.sent(inputs), calls=calls)

    @contextmanager
    def sampler(self, inputs: Inputs, *, training: bool) -> Iterator[Sampler]:
        given = self.link.sent(inputs)
        yield ForeignSampler(
            self.session("watching the model's draws", "open_sampler", inputs=given, training=training)
        )

    def initialised(self, inputs: Inputs) -> Subject:
        lazy = any(layer.lazy for layer in self.inventory().layers.values())
        return self.after_calls(inputs, 1) if lazy else self

    def trained(self, inputs: Inputs, steps: int, *, train_mode: bool, gradients: bool) -> Subject:
        how = {"steps": steps, "train_mode": train_mode, "gradients": gradients, "modes": self.modes}
        return self._after("training the model", "trained", inputs=self.link.sent(inputs), **how)

    def disturbed(self, slots: list[Slot]) -> Subject:
        return self._after("changing unsaved tensors", "disturbed", paths=[slot.path for slot in slots])

    def fresh(self, build: Callable[[], object] | None) -> tuple[Subject, bool]:
        facts, is_new = self.ask("building a new instance", "fresh")
        return self.leading_to(facts), is_new

    def save(self, how: str | Callable[[Any, Path], object], path: Path) -> Subject:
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

    def reopen(self, how: str | Callable[[Path], object], path: Path) -> tuple[Subject, bool]:
        facts, is_new = self.ask(
            "loading the model", "reopen", file_format=_format(how), path=str(path), modes=self.modes
        )
        return self.leading_to(facts), is_new

    def deep_copies(self) -> tuple[Subject, Subject]:
        copy, beside_changed = self.ask("copying the model", "deep_copies")
        return self.leading_to(copy), self.leading_to(beside_changed)

    def converter(self) -> Converter:
        from stillsame.backends.foreign.converter import ForeignConverter  # it builds on this class

        return ForeignConverter(self)


def _format(how: object) -> str | None:
    return how if isinstance(how, str) else None
