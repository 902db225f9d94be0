"""A setting of a runtime that can change results, and that one switch turns off."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

from stillsame.core.capabilities import Capability
from stillsame.core.runner import Runner


@dataclass(frozen=True)
class Setting:
    fact: str
    """As in "OpenVINO computes in bfloat16 by default on this CPU"."""
    without: str
    """As in "in float32"."""
    switch: str
    """A sentence that says how to turn it off."""
    narrows: bool = False
    """It lowers the precision, so its rounding can hide a fault."""


class HasSetting(Capability):
    @property
    @abstractmethod
    def setting(self) -> Setting | None: ...

    @abstractmethod
    def without_setting(self) -> Runner:
        """The same model with the setting off. It is closed along with this runner."""
