"""What a search needs of releases and of commits alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stillsame.cli.targets.spec import TargetSpec


@dataclass(frozen=True)
class Setting:
    """How to run the target at one version."""

    spec: TargetSpec
    paths: Sequence[Path]
    """Imports look here before the environment."""
    folder: Path | None = None
    """The working directory, if not the user's."""


class Unusable(Exception):
    """This version cannot be installed, run or judged. The message says why."""


class History(Protocol):
    @property
    def noun(self) -> str: ...

    @property
    def parents(self) -> Mapping[str, Sequence[str]]:
        """Each version after its parents, from the good one to the bad one."""

    @property
    def notes(self) -> Sequence[str]: ...

    def label(self, version: str) -> str: ...

    def described(self, version: str) -> str:
        """The label, with whatever helps to recognise it."""

    def setting(self, version: str, spec: TargetSpec) -> Setting: ...
