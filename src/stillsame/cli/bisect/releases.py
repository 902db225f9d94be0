"""A package's releases: listed and fetched from the user's own index, each into a folder of its own."""

from __future__ import annotations

import ast
import hashlib
import importlib
import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from stillsame.cli.bisect.programs import Interpreter, ProgramFailed, output_of
from stillsame.cli.bisect.search import Setting, Unusable
from stillsame.core.drafts import temporary_folder
from stillsame.core.progress import announce
from stillsame.errors import UsageError, one_line
from stillsame.targets.spec import TargetSpec
from stillsame.wording import listing

_PIP = (sys.executable, "-m", "pip")
_UV_VARIABLES = {
    "index-url": ("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "extra-index-url": ("UV_INDEX", "UV_EXTRA_INDEX_URL"),
    "find-links": ("UV_FIND_LINKS",),
    "no-index": ("UV_NO_INDEX", "UV_OFFLINE"),
}
CACHE_VARIABLE = "STILLSAME_CACHE"
# Gigabytes each, or the ground that compiled code stands on. Fetched only when it is the package searched.
_FOUNDATIONS = re.compile(
    r"torch|torchvision|torchaudio|triton|jax|jaxlib|numpy|(tensorflow|mxnet|nvidia|cuda|cupy|jax-cuda\d+)(-.*)?"
)


class Index:
    """uv and pip ignore each other's settings. Each is told, or a private name is looked up in public."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        settings = _pip_settings()
        self._certificate = settings.get("cert")
        self.options: list[str] = []
        for name, variables in _UV_VARIABLES.items():
            for_uv = next(filter(None, map(os.environ.get, variables)), "")
            if name == "no-index":
                given = {settings.get(name, "").lower(), for_uv.lower()}
                self.options += ["--no-index"] * bool(given & {"1", "true", "yes", "on"})
                continue
            places = for_uv.split(",") if name == "find-links" else for_uv.split()
            # uv lets an index have a name, as in name=https://...
            places = [re.sub(r"^[\w-]+=", "", place) for place in places if place]
            places += settings.get(name, "").split()
            self.options += [f"--{name}={place}" for place in (places[:1] if name == "index-url" else places)]

    def releases(self, package: str) -> list[str]:
        version = self._interpreter.markers["python_version"]
        options = "--pre", "--ignore-requires-python", f"--python-version={version}", *self.options
        offered = _offered(package, options)
        try:
            listed = output_of(*_PIP, "index", "versions", *options, package)
        except ProgramFailed as error:
            if offered:  # every one is yanked
                return offered
            raise UsageError(
                f"The releases of {package} could not be listed ({error}). "
                "Check the name, and that pip can reach its index."
            ) from None
        line = listed.partition("Available versions:")[2].partition("\n")[0]
        return [*offered, *(release.strip() for release in line.split(","))]

    def install(self, requirement: str, folder: Path) -> None:
        """With no dependencies and no isolated build, as either could fetch torch."""
        python = self._interpreter.python
        common = "--no-deps", "--no-build-isolation", f"--target={folder}", *self.options, requirement
        if uv := _find_uv():
            certificate = {"SSL_CERT_FILE": self._certificate} if self._certificate else {}
            own = f"--python={python}", "--no-python-downloads", "--link-mode=copy"
            with suppress(ProgramFailed):
                output_of(uv, "pip", "install", *own, *common, variables={**certificate, **os.environ})
                return
            shutil.rmtree(folder, ignore_errors=True)
        # uv no longer serves the oldest Pythons, and refuses some old releases that pip takes.
        own_pip = any(Path(path, "pip").is_dir() for path in self._interpreter.paths)
        pip = (python, "-m", "pip") if own_pip else (*_PIP, f"--python={python}")
        output_of(*pip, "install", "--no-compile", *common, variables={**os.environ, "PIP_USER": "0"})


def _offered(package: str, options: Iterable[str]) -> list[str]:
    """`pip index` hides yanked releases. pip names them only when asked for a version that does not exist."""
    # With these settings, pip would fail before it names any.
    variables = {**os.environ, "PIP_CONSTRAINT": os.devnull, "PIP_REQUIRE_HASHES": "0"}
    try:
        output_of(*_PIP, "download", "--no-deps", *options, f"{package}<0,>0", variables=variables)
    except ProgramFailed as error:
        lists = re.findall(r"(?:from|yanked) versions: ([^)\n]+)", error.stderr)
        return [release for line in lists for release in line.split(", ") if release != "none"]
    return []


def _pip_settings() -> dict[str, str]:
    try:
        lines = output_of(*_PIP, "config", "list").splitlines()
    except ProgramFailed as error:
        raise UsageError(
            f"--package needs pip, which does not run ({error}). Install stillsame[bisect]."
        ) from None
    settings = {}
    for section in ("global.", "install.", ":env:."):  # each overrides the one before
        for key, _, value in (line.partition("=") for line in lines if line.startswith(section)):
            settings[key.removeprefix(section)] = str(ast.literal_eval(value))
    return settings


def _find_uv() -> str | None:
    try:
        return str(importlib.import_module("uv").find_uv_bin())
    except (ImportError, FileNotFoundError):
        return shutil.which("uv")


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
            with temporary_folder(self._root) as draft:
                self._index.install(wanted, draft / "site")
                (draft / "site").rename(folder)  # whole or not at all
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


class Releases:
    noun = "release"

    def __init__(self, package: str, good: str, bad: str, interpreter: Interpreter) -> None:
        try:
            canonicalize_name(package, validate=True)
        except InvalidName:
            raise UsageError(
                f"--package {package!r} is no package's name. Give it without a version."
            ) from None
        self._package = package
        wanted = _version("--good", good), _version("--bad", bad)
        index, known = Index(interpreter), set()
        for text in index.releases(package):
            with suppress(InvalidVersion):
                known.add(Version(text))
        first, last = (self._release(version, sorted(known)) for version in wanted)
        if first == last:
            raise UsageError(f"--good and --bad are both {package} {first}. Give two releases.")
        between = (v for v in known if min(first, last) < v < max(first, last) and not v.is_prerelease)
        order = [str(version) for version in sorted([first, *between, last], reverse=last < first)]
        self.parents = {order[0]: (), **{later: (earlier,) for earlier, later in itertools.pairwise(order)}}
        self._overlays = Overlays(interpreter, index)
        self._brought: dict[str, list[str]] = {}

    def _release(self, wanted: Version, known: list[Version]) -> Version:
        # A withdrawn release lives on as 1.0.post0, and a variant as 1.0+cpu.
        close = [v for v in known if v == wanted] or [
            v for v in known if Version(v.base_version) == wanted and not v.is_prerelease
        ]
        if not close:
            around = [v for v in known if v < wanted][-2:] + [v for v in known if v > wanted][:2]
            raise UsageError(f"{self._package} has no release {wanted}. The nearest are {listing(around)}.")
        return close[0]

    @property
    def notes(self) -> list[str]:
        return [
            f"{self.label(version)} ran with {listing(brought)}, which it needs and the environment lacks."
            for version in self.parents
            if (brought := self._brought.get(version))
        ]

    def label(self, version: str) -> str:
        return f"{self._package} {version}"

    described = label

    def setting(self, version: str, spec: TargetSpec) -> Setting:
        overlay = self._overlays.of(self._package, version)
        self._brought[version] = list(overlay)[1:]
        return Setting(spec, list(overlay.values()))


def _version(option: str, text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise UsageError(f"{option} {text!r} is not a version. Give one such as 4.38.2.") from None
