"""A history of versions, halved until a bad one has no suspect left before it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from stillsame.core.progress import announce
from stillsame.targets.spec import TargetSpec

Parents = Mapping[str, Sequence[str]]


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


@dataclass
class Search:
    parents: Parents
    goods: list[str]
    bad: str
    skipped: dict[str, str] = field(default_factory=dict)

    @classmethod
    def over(cls, parents: Parents, has_changed: Callable[[str], bool]) -> Search:
        """The first version is known to be good and the last to be bad."""
        versions = list(parents)
        search, tried = cls(parents, [versions[0]], versions[-1]), 0
        while (version := search._next()) is not None:
            announce("searching", tried, tried + len(search.suspects).bit_length())
            tried += 1
            try:
                if has_changed(version):
                    search.bad = version
                else:
                    search.goods.append(version)
            except Unusable as why:
                search.skipped[version] = str(why)
        return search

    @property
    def suspects(self) -> list[str]:
        """Those that may be the first to be bad, in order."""
        left = self._ancestry([self.bad]) - self._ancestry(self.goods)
        return [version for version in self.parents if version in left]

    @property
    def last_good(self) -> str:
        before = self._ancestry([self.bad]).intersection(self.goods)
        return [version for version in self.parents if version in before][-1]

    def _next(self) -> str | None:
        suspects = self.suspects[:-1]
        usable = [place for place, version in enumerate(suspects) if version not in self.skipped]
        return suspects[min(usable, key=lambda place: abs(2 * place + 1 - len(suspects)))] if usable else None

    def _ancestry(self, versions: Sequence[str]) -> set[str]:
        found = set(versions)
        for version in reversed(list(self.parents)):
            if version in found:
                found.update(self.parents[version])
        return found
