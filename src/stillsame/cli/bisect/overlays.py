"""Folders that hold one release each, to be imported in front of the user's environment."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from stillsame.cli.bisect.history import Unusable
from stillsame.cli.bisect.index import Index
from stillsame.cli.bisect.interpreter import Interpreter
from stillsame.cli.bisect.programs import ProgramFailed
from stillsame.core.progress import announce
from stillsame.errors import UsageError, one_line

CACHE_VARIABLE = "STILLSAME_CACHE"
# Gigabytes each, or the ground that compiled code stands on. Fetched only when it is the package searched.
_FOUNDATIONS = re.compile(
    r"torch|torchvision|torchaudio|triton|jax|jaxlib|numpy|(tensorflow|mxnet|nvidia|cuda|cupy|jax-cuda\d+)(-.*)?"
)


class Overlays:
    def __init__(self, interpreter: Interpreter, index: Index) -> None:
        self._interpreter = interpreter
        self._index = index
        self._installed = _versions(interpreter.paths)
        # A source release is compiled against this environment, and another index may reuse a name.
        identity = interpreter.prefix, interpreter.markers, self._installed.get("numpy"), index.options
        self._root = _cache() / "overlays" / _digest(repr(identity))

    def of(self, package: str, version: str) -> dict[str, Path]:
        """By name and version: the release, then what it needs and the environment lacks."""
        folders: list[Path] = []
        waiting, seen = [Requirement(f"{package}=={version}")], {canonicalize_name(package)}
        for requirement in waiting:
            try:
                folders.append(self._fetched(requirement))
            except ProgramFailed as error:
                if not folders:
                    raise Unusable(f"it does not install ({error})") from None
                continue  # it may run all the same
            for needed in self._unmet(folders[-1]):
                if (name := canonicalize_name(needed.name)) not in seen and not _FOUNDATIONS.fullmatch(name):
                    seen.add(name)
                    waiting.append(needed)
        return {" ".join(held): folder for folder in folders for held in _versions([str(folder)]).items()}

    def _fetched(self, requirement: Requirement) -> Path:
        wanted = f"{canonicalize_name(requirement.name)}{requirement.specifier}"
        folder = self._root / f"{canonicalize_name(requirement.name)}-{_digest(wanted)}"
        if folder.is_dir():
            return folder
        announce(f"installing {wanted}")
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._root, prefix=".draft-") as draft:
                self._index.install(wanted, Path(draft, "site"))
                Path(draft, "site").rename(folder)  # whole or not at all
        except OSError as error:
            if not folder.is_dir():  # else another search was quicker
                raise UsageError(
                    f"The cache {self._root} cannot be written ({one_line(error, 100)}). "
                    f"Set {CACHE_VARIABLE} to another folder."
                ) from None
        return folder

    def _unmet(self, folder: Path) -> Iterator[Requirement]:
        for text in (t for held in metadata.distributions(path=[str(folder)]) for t in held.requires or ()):
            with suppress(InvalidRequirement, InvalidVersion):
                needed = Requirement(text)
                if needed.marker is None or needed.marker.evaluate(
                    {**self._interpreter.markers, "extra": ""}
                ):
                    present = self._installed.get(canonicalize_name(needed.name))
                    met = present is not None and needed.specifier.contains(present, prereleases=True)
                    if not met and needed.url is None:
                        yield needed


def _versions(paths: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for distribution in metadata.distributions(path=list(paths)):
        if name := next(iter(distribution.metadata.get_all("Name") or ()), None):
            found.setdefault(canonicalize_name(name), distribution.version)
    return found


def _cache() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "stillsame"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]
