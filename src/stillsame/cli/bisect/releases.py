"""The releases of a package between two of them."""

from __future__ import annotations

import itertools
from contextlib import suppress

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from stillsame.cli.bisect.history import Setting
from stillsame.cli.bisect.index import Index
from stillsame.cli.bisect.interpreter import Interpreter
from stillsame.cli.bisect.overlays import Overlays
from stillsame.cli.targets.spec import TargetSpec
from stillsame.errors import UsageError
from stillsame.wording import listing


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
