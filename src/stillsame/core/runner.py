"""What every back end provides: a `Runner`, which runs a `Plan` and records. It never judges."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from stillsame.core.run import Call, CallKey, Choice, OperatorKey, Run
from stillsame.core.state import AttributePair
from stillsame.core.values import Array, Tree
from stillsame.errors import NotApplicable


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, given: object) -> Inputs:
        if isinstance(given, Inputs):
            return given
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

    attributes: tuple[AttributePair, ...] = ()
    """Each pair's `a` goes in; where that is absent, the attribute is taken out."""
    feed: Mapping[CallKey, Tree] = field(default_factory=dict)
    swap: Mapping[CallKey, Tree] = field(default_factory=dict)
    rewrites: Mapping[OperatorKey, Rewrite] = field(default_factory=dict)
    """These need a plan that records operators."""

    def __or__(self, other: Edits) -> Edits:
        return Edits(
            self.attributes + other.attributes,
            {**self.feed, **other.feed},
            {**self.swap, **other.swap},
            {**self.rewrites, **other.rewrites},
        )


@dataclass(frozen=True)
class Perturbation:
    """Move each constant by about one rounding, to measure what rounding it could do."""

    trial: int
    spare: frozenset[int] = frozenset()
    """Fingerprints of constants to leave alone."""
    results: bool = False
    """Also move what each operator returns, as a float32 run would."""
    dtype: str | None = None
    """The dtype whose rounding it is, if not float32 or the plan's `round_to`."""


@dataclass(frozen=True)
class Plan:
    precision: Literal["native", "plain", "float64"] = "native"
    """`plain` is the model's own precision, less any narrower cast, fused path or compiled code."""
    layers: bool = False
    operators: bool = False
    round_to: str | None = None
    """In float64, first round each constant and input to this dtype."""
    perturbation: Perturbation | None = None
    edits: Edits = Edits()
    until: CallKey | None = None
    """Stop once this call has returned."""
    bounds: Literal["check", "mend"] | None = None
    """Look at indices before each lookup; fail on those outside the table, or move them into it."""
    watch_inputs: bool = False
    keep_choices: bool = False
    pinned: tuple[Choice, ...] = ()
    """Wherever an argmax, top-k or comparison comes out otherwise than here, it gets these operands."""
    backward: bool = False
    """Go on to a backward pass, as a training step would."""


NATIVE = Plan()


@dataclass(frozen=True)
class RunnerInfo:
    """What a runner is, and which plans it serves. The defaults describe one that gives only outputs."""

    framework: str
    name: str = "this model"
    """How messages speak of it, as in "an ONNX file"."""
    dtype: str | None = None
    """Of most of its weights, if that is known."""
    float64: bool = False
    """It runs in float64, and without its fused paths and narrow casts."""
    layers: bool = False
    """Its module calls can be recorded, fed and swapped, and its attributes set."""
    operators: bool = False
    """Its operators can be recorded."""
    editable: bool = False
    """Its operators can be rewritten, which proves a cause by making the same change."""
    backward: bool = False
    exported: bool = False
    """An exporter made it, and those rename, flatten and drop outputs and settings."""
    train_mode: bool = False
    """Switching it to training mode changes what it computes."""
    is_module: bool = True
    """False for a plain function, which cannot be saved or moved."""
    precision: str | None = None
    """What it works in, by its name in `core.precision`, where it shows that and `dtype` does not say it."""

    def refusal(self, plan: Plan) -> str | None:
        """Why the runner cannot serve this plan, if it cannot."""
        edits = plan.edits
        lacks = {
            "runs only at its own precision": plan.precision != "native" and not self.float64,
            "shows no layers": bool(plan.layers or edits.attributes or edits.feed or edits.swap)
            and not self.layers,
            "shows no operators": plan.operators and not self.operators,
            "cannot be edited": bool(edits.rewrites) and not self.editable,
            "has no backward pass": plan.backward and not self.backward,
        }
        return next((f"{self.name} {lack}" for lack, lacking in lacks.items() if lacking), None)

    def require(self, plan: Plan) -> None:
        if refusal := self.refusal(plan):
            raise NotApplicable(refusal)

    def visible(self, plan: Plan) -> Plan:
        """The plan, recording only as deep as this runner can be seen."""
        return replace(plan, layers=plan.layers and self.layers, operators=plan.operators and self.operators)


def framework_among(libraries: Collection[str]) -> str:
    """Each comes before those that it may run on."""
    return next((name for name in ("keras", "flax", "mxnet", "jax", "torch") if name in libraries), "numpy")


class Runner(ABC):
    """A model in one state. All else that a back end may offer is in `core.capabilities`."""

    @property
    @abstractmethod
    def info(self) -> RunnerInfo: ...

    @abstractmethod
    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        """Leaves no mark on what is the user's. An error of the model's is the run's `failure`."""

    def close(self) -> None:  # noqa: B027
        """Called once the last run is made, to free a session or a process."""
