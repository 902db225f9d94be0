"""What a runtime has to provide. It takes and gives NumPy arrays, so a child process needs no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from stillsame.backends.runtimes.graph import Port, Values
from stillsame.core.capabilities.settings import Setting
from stillsame.core.run import Operator


@dataclass(frozen=True)
class Facts:
    framework: str
    name: str
    """How messages speak of it, as in "an OpenVINO file"."""
    layer_type: str
    ports: list[Port]
    environment: dict[str, str]
    weights: str = "float32"
    """The dtype that most of them are stored in."""
    arithmetic: str = "float32"
    """The float type that it computes in."""
    widths_known: bool = False
    """It shows no layers, yet is known to compute in nothing narrower than these two say."""
    operators: bool = False
    """It has `trace`."""
    setting: Setting | None = None
    """A default of the runtime that can change results. `run_plain` runs without it."""
    notes: list[str] = field(default_factory=list)


class Engine(ABC):
    """One that opens a file raises `UsageError` from its constructor if the file cannot be used."""

    @abstractmethod
    def facts(self) -> Facts: ...

    @abstractmethod
    def run(self, feeds: Values) -> Values:
        """The untouched model, as a user would run it. Outputs are in the model's order."""

    def run_plain(self, feeds: Values) -> Values:
        """Without the setting that the facts name."""
        raise NotImplementedError

    def trace(self, feeds: Values, plain: bool) -> tuple[Values, list[Operator]]:
        """On a copy that shows every inner value, and so may fuse less."""
        raise NotImplementedError
