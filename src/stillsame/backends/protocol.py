"""What the core may ask of a back end. A back end runs and records; it never judges."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from stillsame.backends.draws import Sampler
from stillsame.errors import UsageError
from stillsame.refusals import NotApplicable as NotApplicable
from stillsame.trace.inventory import Inventory, TensorFacts
from stillsame.trace.operators import OperatorKey
from stillsame.trace.run import Call, CallKey, Run
from stillsame.trace.state import Census, Slot, SlotPair
from stillsame.trace.strays import Diagnosis
from stillsame.trace.values import Array, Tree


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, given: object) -> Inputs:
        if type(given) is tuple:  # not a named tuple: a PackedSequence is one argument
            return cls(given)
        return cls(kwargs=dict(given)) if isinstance(given, Mapping) else cls((given,))


class Seen(NamedTuple):
    """An operator's result as it comes, with its first operand and the module call that it is in."""

    value: NDArray[Any]
    operand: Array | None
    call: Call


@dataclass(frozen=True)
class Rewrite:
    arguments: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None
    """From an operator's arguments by name to those that change."""
    result: Callable[[Seen], NDArray[Any]] | None = None


@dataclass(frozen=True)
class Edits:
    """Changes for the length of one run, with values taken from another model."""

    slots: tuple[SlotPair, ...] = ()
    """Each pair's `a` goes in; where that is absent, the attribute is taken out."""
    feed: Mapping[CallKey, Tree] = field(default_factory=dict)
    swap: Mapping[CallKey, Tree] = field(default_factory=dict)
    rewrites: Mapping[OperatorKey, Rewrite] = field(default_factory=dict)
    """These need a plan that records operators."""

    def __or__(self, other: Edits) -> Edits:
        return Edits(
            self.slots + other.slots,
            {**self.feed, **other.feed},
            {**self.swap, **other.swap},
            {**self.rewrites, **other.rewrites},
        )


@dataclass(frozen=True)
class Nudge:
    """Move each constant by about one rounding, to measure what rounding it could do."""

    trial: int
    spare: frozenset[int] = frozenset()
    """Fingerprints of constants to leave alone."""
    results: bool = False
    """Also move what each operator returns, as a float32 run would."""


@dataclass(frozen=True)
class Plan:
    precision: Literal["native", "plain", "float64"] = "native"
    """`plain` is the model's own precision, less any narrower cast, fused path or compiled code."""
    layers: bool = False
    operators: bool = False
    round_to: str | None = None
    """In float64, first round each constant and input to this dtype."""
    nudge: Nudge | None = None
    edits: Edits = Edits()
    until: CallKey | None = None
    """Stop once this call has returned."""
    bounds: Literal["check", "mend"] | None = None
    """Look at indices before each lookup; fail on those outside the table, or move them into it."""
    watch_inputs: bool = False
    backward: bool = False
    """Go on to a backward pass, as a training step would."""


NATIVE = Plan()


@dataclass(frozen=True)
class Loaded:
    """A checkpoint's keys that did not fit the model that it was loaded into."""

    subject: Subject
    missing: list[str]
    unexpected: list[str]


class Subject(Protocol):
    """A model in one state, and the states that steps lead to. None leaves a mark on what is the user's."""

    @property
    def dtype(self) -> str | None:
        """The dtype of most of its weights."""

    def run(self, inputs: Inputs, plan: Plan = ...) -> Run: ...

    def census(self) -> Census: ...

    @property
    def training(self) -> bool:
        """Whether any of its modules is in training mode."""

    @property
    def modes(self) -> dict[str, bool]:
        """By module path: whether it is in training mode."""

    @property
    def exported(self) -> bool:
        """It is a graph made by an exporter, which renames, flattens and drops outputs."""

    @property
    def is_module(self) -> bool:
        """False for a plain function, which cannot be saved or moved."""

    def inventory(self, optimizer: object = None) -> Inventory: ...

    def still_optimised(self, tensors: list[TensorFacts]) -> list[bool]:
        """For each, whether some optimizer of the process holds it."""

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        """After a run failed: what is wrong with the names, count or rank of the inputs, if anything."""

    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        """A copy, with other arrays under the paths that a run's recorded inputs have."""

    def fitted_to(self, other: Subject) -> Subject:
        """The same model, taking inputs that were made for the other's dtype and device."""

    def renamed(self, names: Mapping[str, str]) -> Subject:
        """The same model, with these modules and all inside them under other paths."""

    def with_seed(self, seed: int) -> Subject:
        """The same model, with other random draws."""

    def frozen(self) -> Subject:
        """As it is now, whatever the user does to it later."""

    def in_eval_mode(self) -> Subject: ...

    def in_train_mode(self) -> Subject: ...

    def after_mode_switch(self) -> Subject:
        """After a switch to the other mode and back."""

    def moved(self, how: Literal["device", "dtype"]) -> Subject:
        """After a move to another device, or a wider dtype, and back."""

    def on_second_device(self) -> tuple[OnSecondDevice, bool]:
        """On another device; false if that is only simulated."""

    def after_calls(self, inputs: Inputs, calls: int) -> Subject: ...

    def sampler(self, inputs: Inputs, *, training: bool) -> AbstractContextManager[Sampler]:
        """For calls in this mode that follow one another, with nothing put back until the last."""

    def initialised(self, inputs: Inputs) -> Subject:
        """With its lazy layers built."""

    def trained(self, inputs: Inputs, steps: int, *, train_mode: bool, gradients: bool) -> Subject:
        """After some steps, back in its present modes. Without `gradients`, weights move at random."""

    def disturbed(self, slots: list[Slot]) -> Subject:
        """With other values in these attributes' tensors."""

    def fresh(self, build: Callable[[], object] | None) -> tuple[Subject, bool]:
        """A new instance with other weights; false if it is only a copy with its saved state scrambled."""

    def save(self, how: str | Callable[[Any, Path], object], path: Path) -> Subject:
        """Write it in a named format or with the user's code, and return it as that leaves it."""

    def load(self, file_format: str, path: Path, modes: dict[str, bool]) -> Loaded:
        """This model with a checkpoint loaded into it."""

    def reopen(self, how: str | Callable[[Path], object], path: Path) -> tuple[Subject, bool]:
        """The model that this one's file gives; false if that is the very instance that wrote it."""

    def deep_copies(self) -> tuple[Subject, Subject]:
        """One deep copy: beside this model as it is, and beside this model with other weights."""


class OnSecondDevice(Subject, Protocol):
    def diagnosis(self, inputs: Inputs) -> Diagnosis:
        """The tensors that are on the wrong device in a run there."""


class StepFailed(Exception):
    """A step other than a forward pass raised, in the model's own code or its framework's."""


class Unsupported(NotApplicable, UsageError):
    """This version of the framework lacks what a step needs. The message names the version.

    The check is skipped. A call that gives no report, such as `record`, raises it as a `UsageError`.
    """
