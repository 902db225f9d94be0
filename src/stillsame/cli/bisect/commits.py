"""The commits of a repository between two of them, each checked out in a clone of our own."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stillsame.cli.bisect.programs import Interpreter, ProgramFailed, output_of
from stillsame.cli.bisect.search import Setting, Unusable
from stillsame.errors import UsageError
from stillsame.targets.lfs import is_pointer
from stillsame.targets.spec import TargetSpec

# A git hook sets these, and they would point our checkouts at the user's working tree.
_REDIRECTIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
_SHORT = 10


class Commits:
    noun = "commit"
    notes: tuple[str, ...] = ()

    def __init__(
        self, repository: Path, good: str, bad: str, interpreter: Interpreter, scratch: Path
    ) -> None:
        if shutil.which("git") is None:
            raise UsageError("--git needs the git command, which was not found. Install it.")
        try:
            self._root = Path(_git(repository, "rev-parse", "--show-toplevel").rstrip("\r\n")).resolve()
            first, last = self._commit("--good", good), self._commit("--bad", bad)
            listed = _git(
                self._root, "rev-list", "--parents", "--ancestry-path", "--topo-order", f"{first}..{last}"
            )
            if not listed:
                raise UsageError(
                    f"--bad {bad} does not come after --good {good}. Give the older one as --good."
                )
            self._clone = scratch.resolve() / (self._root.name or "repository")
            _git(scratch, "clone", "--quiet", "--shared", "--no-checkout", "--", self._root, self._clone)
            self._untracked = _git(self._root, "ls-files", "--others", "--directory", "-z").split("\0")[:-1]
        except ProgramFailed as error:
            raise UsageError(
                f"--git {repository} cannot be read ({error}). Give a local working tree."
            ) from None
        lines = [line.split() for line in reversed(listed.splitlines())]
        self.parents = {first: [], **{commit: parents for commit, *parents in lines}}
        self._paths = [*map(Path, interpreter.paths), self._root, self._root / "src"]

    def _commit(self, option: str, name: str) -> str:
        try:
            return _git(self._root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").strip()
        except ProgramFailed:
            raise UsageError(
                f"{option} {name} is no commit of {self._root}. Give a tag, a branch or a hash."
            ) from None

    def label(self, version: str) -> str:
        return version[:_SHORT]

    def described(self, version: str) -> str:
        runner = _git(self._root, "log", "-1", "--no-show-signature", "--format=%s", version).strip()
        return f'{self.label(version)} "{runner}"'

    def setting(self, version: str, spec: TargetSpec) -> Setting:
        try:
            _git(self._clone, "clean", "--quiet", "-ffdx")
            _git(self._clone, "checkout", "--quiet", "--force", "--detach", version)
        except ProgramFailed as error:
            raise Unusable(f"it cannot be checked out ({error})") from None
        for name in self._untracked:
            self._lend(self._root / name)
        folder = None
        if spec.kind == "file" and (there := self._in_clone(Path(spec.location))):
            self._lend(Path(spec.location).resolve())  # it may be younger than this commit
            spec = replace(spec, location=str(there))
        elif spec.kind == "pretrained" and (there := self._in_clone(Path(spec.location))) and there.is_dir():
            # A saved model in the repository has a history too. Git LFS leaves no weights in a clone.
            if any(there.glob("*.safetensors")) and not any(map(is_pointer, there.glob("*.safetensors"))):
                spec = replace(spec, location=str(there))
        elif spec.kind == "module":  # such a target is imported from the working directory first
            folder = self._in_clone(Path.cwd())
        paths = (there for there in map(self._in_clone, self._paths) if there and there.is_dir())
        own = [path for path in dict.fromkeys(paths) if path.resolve().is_relative_to(self._clone)]
        return Setting(spec, own, folder)

    def _in_clone(self, path: Path) -> Path | None:
        path = path.resolve()
        return self._clone / path.relative_to(self._root) if path.is_relative_to(self._root) else None

    def _lend(self, path: Path) -> None:
        """What git does not track, such as a script or a checkpoint, is the same at every commit."""
        there = self._clone / path.relative_to(self._root)
        inside = there.parent.resolve().is_relative_to(self._clone)
        if not inside or os.path.lexists(there) or path.name == "__pycache__":
            return
        with suppress(OSError):  # if it matters, the run will say what it lacks
            there.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".py":  # through a link it would find its neighbours in the working tree
                shutil.copyfile(path, there)
            else:
                there.symlink_to(path)


def _git(folder: Path, *arguments: str | Path) -> str:
    variables = {name: value for name, value in os.environ.items() if name not in _REDIRECTIONS}
    return output_of(
        "git", "-C", folder, "-c", f"core.hooksPath={os.devnull}", *arguments, variables=variables
    )
