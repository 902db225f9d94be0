"""One run of a model: its results, the calls and operators behind them, and their pairing with another."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stillsame.core.values import Array, Tree

INPUT = "input"
# Larger results, which are attention scores as a rule, are left out.
LARGEST_VALUE = 2**24


class OperatorKey(NamedTuple):
    path: str
    """The innermost module that was running."""
    name: str
    nth: int
    """Among that module's operators of this name, within one call of it."""


class SourceLine(NamedTuple):
    place: str
    """The file and the number."""
    text: str


@dataclass(eq=False)
class Operator:
    """One result of one operator. Each of the model's inputs is one too, named `INPUT`."""

    key: OperatorKey
    value: Array | None
    parents: tuple[int, ...] = ()
    """Where its operands are in the run's list. Weights, and what comes of them alone, are not in it."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """By name: a plain value, or an `Operand` for a tensor."""
    occurrence: int = 0
    """Which call of the module it belongs to."""
    view: bool = False
    """It only shows its operand's values in another shape."""
    line: SourceLine | None = None
    """The user's line that ran it."""

    def is_like(self, other: Operator) -> bool:
        """As `add_` in one library and `Add` in another."""
        return self.key.name.strip("_").lower() == other.key.name.strip("_").lower()


class Operand(NamedTuple):
    place: int | None
    """In the run's list; None for a weight."""
    shape: tuple[int, ...]


class CallKey(NamedTuple):
    path: str
    occurrence: int


ROOT = CallKey("", 0)


@dataclass(eq=False)
class Call:
    key: CallKey
    layer_type: str
    source: str | None
    """The file and line that best show this layer: its own code, or for a stock layer its caller's."""
    call_site: str | None
    inputs: Tree
    outputs: Tree | None = None
    """As the layer made them, before any swap. None if it never returned."""
    children: list[Call] = field(default_factory=list)

    def walk(self) -> Iterator[Call]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True)
class Failure:
    """An exception that the model raised."""

    error: str
    where: str | None
    layer_type: str | None
    source: str | None
    frames: list[str]
    evidence: dict[str, Any] = field(default_factory=dict)
    is_about_indices: bool = False


def constant_fingerprint(pieces: Iterable[tuple[int, int]]) -> int:
    """From each piece's size and the sum of its bits, so that it is the same however the tensor is cut up."""
    sums = list(pieces)
    return hash((sum(size for size, _ in sums), sum(bits for _, bits in sums) % 2**64))


class Choice(NamedTuple):
    """One argmax, top-k, comparison or the like."""

    fingerprint: int
    operands: tuple[Array, ...]


class Island(NamedTuple):
    """A kernel with no float64 form, which ran natively in a float64 run."""

    name: str
    dtype: str
    """The narrowest that it rounds to, of those with 16 bits or more."""
    where: str = ""
    """The innermost module that was running, if the run recorded layers."""
    by_address: bool = False
    """It was handed memory, so what it read and wrote was not seen."""


@dataclass(frozen=True)
class Arithmetic:
    """What a run at another precision learned of the model's arithmetic."""

    constants: frozenset[int] = frozenset()
    """Fingerprints of the weights, tables and scalars that it used."""
    narrow_casts: frozenset[str] = frozenset()
    """Dtypes it asked for that are narrower than its own."""
    choices: tuple[int, ...] = ()
    """A fingerprint of each argmax, top-k, comparison or the like, which rounding can flip."""
    partly_native: bool = False
    """Some arithmetic stayed at the model's own precision, as in a detour through NumPy."""
    quantised: bool = False
    kept_choices: tuple[Choice, ...] = ()
    """In a plain run, if the plan asked for them."""
    margin: float | None = None
    """With choices pinned: the largest relative error of an operand that had to be put in to flip one."""
    islands: frozenset[Island] = frozenset()
    """A perturbation moves their operands and results by one rounding."""


@dataclass(frozen=True)
class Run:
    root: Call
    """The call of the model itself. Its inputs go by argument name."""
    failure: Failure | None = None
    changed_state: bool = False
    """The call changed the model, which was then put back."""
    arithmetic: Arithmetic = Arithmetic()
    operators: list[Operator] = field(default_factory=list)
    """If the plan asked for them, in execution order."""
    written_inputs: dict[str, CallKey] = field(default_factory=dict)
    """If the plan watched them: the call that first wrote into each input."""
    steps: list[Operator] | None = None
    """Where `operators` are whole layers: the framework's own operators, with arguments and no values."""

    @property
    def outputs(self) -> Tree:
        return self.root.outputs or {}

    def calls(self) -> dict[CallKey, Call]:
        return {call.key: call for call in self.root.walk()}


@dataclass(frozen=True, eq=False)
class CallPair:
    a: Call
    b: Call
    children: list[CallPair]

    def walk(self) -> Iterator[CallPair]:
        yield self
        for child in self.children:
            yield from child.walk()


def align_by_name(a: Run, b: Run, prefixes: tuple[str, str] = ("", "")) -> CallPair:
    """Pair calls of one path, in order, within parents that are themselves paired.

    `prefixes`: what a wrapper puts before the paths of each side.
    """
    names = {
        call: call.key.path.removeprefix(prefix)
        for run, prefix in zip((a, b), prefixes, strict=True)
        for call in run.root.walk()
        if call.key.path.startswith(prefix)
    }
    shared = {names.get(call) for call in a.root.walk()} & {names.get(call) for call in b.root.walk()}

    def nearest(call: Call) -> Iterator[Call]:
        for child in call.children:
            yield from [child] if child in names and names[child] in shared else nearest(child)

    def pair(call_a: Call, call_b: Call) -> CallPair:
        waiting: dict[str, deque[Call]] = defaultdict(deque)
        for child in nearest(call_b):
            waiting[names[child]].append(child)
        children = [
            pair(child, waiting[names[child]].popleft()) for child in nearest(call_a) if waiting[names[child]]
        ]
        return CallPair(call_a, call_b, children)

    return pair(a.root, b.root)
