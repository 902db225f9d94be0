"""What the core may ask of a back end about random draws and set-up work, and the answers as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from stillsame.core.values import Tree

Act = Literal["draw", "seed", "restore", "read"]
"""`restore` sets a generator's state. `read` is of the clock or of entropy."""

CLOCK, ENTROPY = "clock", "entropy"


@dataclass(frozen=True)
class RngSite:
    """The innermost line of the user's code, and the innermost module that was running."""

    function: str
    file: str
    line: int
    layer_type: str | None = None
    module: str | None = None
    """Its path, if it is part of the checked model."""
    in_dropout: bool = False
    """That module is a dropout, with a rate above 0."""
    iterator: str | None = None
    """The innermost `__iter__` that was running, such as a sampler's."""
    caller: str | None = field(default=None, compare=False)
    """The user's function that called this one, with its file and line."""

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}"


class RngOrigin(NamedTuple):
    """One kind of event in one function. It is the same from run to run."""

    act: Act
    library: str
    shared: bool
    function: str
    file: str


@dataclass(frozen=True)
class Event:
    act: Act
    library: str
    """Whose generator it is, as in "NumPy"; for a read, `CLOCK` or `ENTROPY`."""
    site: RngSite
    shared: bool = False
    """The generator is the library's global one."""
    generator: int = 0
    """Tells generators apart within one process and run."""
    before: int = 0
    after: int = 0
    """Fingerprints of the generator's state."""
    picks: bool = False
    """The draw gives an order, a choice or a mask, not a table of numbers."""
    unseeded: bool = False
    """The generator was given no seed at all."""
    worker: int = 0
    """Processes that the run starts count from 1."""
    outlives: bool = False
    """That process was still there when the run ended."""

    @property
    def origin(self) -> RngOrigin:
        return RngOrigin(self.act, self.library, self.shared, self.site.function, self.site.file)

    @property
    def state(self) -> int:
        """The state that decides the numbers: the one drawn from, or the one that was set."""
        return self.before if self.act == "draw" else self.after


@dataclass(frozen=True)
class Dropout:
    """A layer in training mode with a dropout rate between 0 and 1."""

    site: RngSite
    setting: str
    rate: float
    drew: bool | None
    """Whether anything was drawn during its calls. None if the back end cannot see that."""
    why: Literal["single-layer", "not-training", "thrown-away"] | None = None


@dataclass(frozen=True)
class RngStep:
    """An operator, or the return of one of the user's functions, with fingerprints of its values."""

    site: RngSite
    operator: str | None
    given: int
    result: int


@dataclass(frozen=True)
class RngPlan:
    """How to make one run. Generators go on from wherever the last run left them."""

    seed: int | None
    """Seed with this first, as the user would. None makes it the next call of the same program."""
    watch: bool = True
    """Record events and dropouts. Compiled code then runs uncompiled."""
    steered: frozenset[RngOrigin] = frozenset()
    """Give the generators of these events a stream of their own that follows the seed. Pin these reads."""
    rewind: bool = False
    """First put everything but the generators back as it was at the mark."""
    deterministic: bool = False
    """Use the framework's deterministic kernels, on one thread."""
    eval_mode: bool = False
    steps: bool = False


@dataclass(frozen=True)
class RngSample:
    result: Tree
    events: list[Event] = field(default_factory=list)
    """The first few from each line, in order: the main process's, then each worker's."""
    dropouts: list[Dropout] = field(default_factory=list)
    steps: list[RngStep] = field(default_factory=list)
    compiled: bool = False
    """It went through code that is compiled when nobody watches."""
    blind: str | None = None
    """Why the watch may have missed draws, if it may."""


class Recompilation(NamedTuple):
    site: RngSite
    reason: str | None


class RngWatcher(Protocol):
    """Calls one function or model again and again. A step raises `StepFailed` if the call raises."""

    def sample(self, take: RngPlan) -> RngSample: ...

    def mark(self) -> None:
        """Remember the present state, to rewind to."""

    def compilations(self, calls: int) -> list[list[Recompilation]]:
        """After a watched run: what each call compiles, starting from nothing, until one needs nothing."""
