"""Timing a call: a step that only some back ends have."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

from stillsame.backends.protocol import Inputs


@runtime_checkable
class Timed(Protocol):
    def seconds(self, inputs: Inputs, *, layers: bool = False) -> dict[str, float]:
        """How long one call takes, under "". With `layers`, each module's share, less its children's.

        Nothing guards the weights here, so a model that writes into them must be frozen first.
        """
