"""Lists and fetches releases, from wherever the user's pip or uv is set to look."""

from __future__ import annotations

import ast
import importlib
import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from stillsame.cli.bisect.interpreter import Interpreter
from stillsame.cli.bisect.programs import ProgramFailed, output_of
from stillsame.errors import UsageError

_PIP = (sys.executable, "-m", "pip")
_UV_VARIABLES = {
    "index-url": ("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "extra-index-url": ("UV_INDEX", "UV_EXTRA_INDEX_URL"),
    "find-links": ("UV_FIND_LINKS",),
    "no-index": ("UV_NO_INDEX", "UV_OFFLINE"),
}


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
        try:
            listed = output_of(*_PIP, "index", "versions", *options, package)
        except ProgramFailed as error:
            raise UsageError(
                f"The releases of {package} could not be listed ({error}). "
                "Check the name, and that pip can reach its index."
            ) from None
        line = listed.partition("Available versions:")[2].partition("\n")[0]
        return [release.strip() for release in line.split(",")]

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
