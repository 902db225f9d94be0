"""The array library under a model: JAX, or torch under Keras."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray

from stillsame.core.operators import Operator
from stillsame.core.run import Arithmetic, Call
from stillsame.core.runner import Inputs, Plan


@dataclass
class Watch:
    inputs: Inputs
    """As the run takes them: at its precision, and known to its log."""
    arithmetic: Callable[[], Arithmetic] = Arithmetic
    operators: list[Operator] = field(default_factory=list)


class Engine(Protocol):
    compiler: str
    """Its name, as users write it."""

    def taken(self, array: Any) -> Any:
        """Any framework's array, as one of this library's that shares no memory with it."""

    def like(self, values: NDArray[Any], array: Any) -> Any:
        """These values, in that array's dtype and on its device."""

    def reseeded(self, state: Any, seed: int) -> Any:
        """Another state for a private generator."""

    def watching(
        self, plan: Plan, dtype: str | None, inputs: Inputs, running: Callable[[], Call]
    ) -> AbstractContextManager[Watch]:
        """Carry out the plan's precision and its operators. With `layers`, nothing runs compiled."""

    def drawing(self, drawn: Callable[[int], int | None]) -> AbstractContextManager[object]:
        """Tell `drawn` a fingerprint of each key that is drawn from. If it gives a seed, draw from that."""

    def compiled(self, function: Callable[[Any, Inputs], Any]) -> Callable[[Any, Inputs], Any]:
        """For a function of some arrays and the inputs. It raises `StepFailed` if the compiler fails."""

    def environment(self) -> Mapping[str, str]: ...
