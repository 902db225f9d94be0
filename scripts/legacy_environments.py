"""Build the environments in which the original incidents happened. Needs x86-64 Linux and Python 3.7.

usage: python scripts/legacy_environments.py [NAME ...]

With no name, all are built: about 4 GB. They go to $STILLSAME_LEGACY, or else ~/.cache/stillsame/legacy.
Python 3.7 and 3.11 are looked for on PATH and under pyenv.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

REQUESTS = "requests==2.22.0 urllib3==1.25.8 idna==2.8 chardet==3.0.4 certifi==2019.11.28"
BASICS = f"numpy==1.18.5 packaging==20.1 pyparsing==2.4.6 six==1.14.0 {REQUESTS}"


@dataclass(frozen=True)
class Recipe:
    python: str
    pinned: str
    """Installed without their dependencies, so that nothing modern is pulled in."""
    resolved: str = ""
    """Installed with their dependencies."""
    over: str | None = None
    """An environment whose packages this one sees behind its own, which saves gigabytes."""


RECIPES = {
    "mxnet-1.6.0": Recipe("3.7", f"mxnet==1.6.0 Cython==0.29.15 {BASICS}"),
    "gluonnlp-0.8.3": Recipe("3.7", "gluonnlp==0.8.3", over="mxnet-1.6.0"),
    "gluonnlp-0.9.0": Recipe("3.7", "gluonnlp==0.9.0.post0", over="mxnet-1.6.0"),
    "mxnet-1.9.1": Recipe(
        "3.11",
        "mxnet==1.9.1 numpy==1.23.5 requests==2.31.0 urllib3==2.0.7 idna==3.6 charset-normalizer==3.3.2 "
        "certifi==2023.11.17",
    ),
    "fastai-1.0.60": Recipe(
        "3.7",
        "torch==1.4.0 fastai==1.0.60 scipy==1.4.1 pandas==1.0.3 matplotlib==3.2.1 fastprogress==0.2.2 "
        f"pyyaml==5.4.1 python-dateutil==2.8.1 pytz==2019.3 cycler==0.10.0 kiwisolver==1.1.0 {BASICS}",
        resolved="spacy==2.2.4",
    ),
    "fastai-1.0.61": Recipe("3.7", "fastai==1.0.61", over="fastai-1.0.60"),
    "fastai2-0.0.24": Recipe(
        "3.7",
        "torch==1.6.0 torchvision==0.7.0 Pillow==7.1.2 scikit-learn==0.23.2 joblib==0.16.0 "
        "threadpoolctl==2.1.0 fastai2==0.0.24 fastcore==0.1.30",
        resolved="ipython==7.16.1 jedi==0.17.2",
        over="fastai-1.0.60",
    ),
}


def folder(name: str) -> Path:
    root = os.environ.get("STILLSAME_LEGACY") or Path.home() / ".cache" / "stillsame" / "legacy"
    return Path(root).absolute() / name


def interpreter(name: str) -> Path:
    return folder(name) / "bin" / "python"


def is_built(name: str) -> bool:
    stamp = folder(name) / "recipe.txt"
    return stamp.exists() and stamp.read_text() == repr(RECIPES[name])


def build(name: str) -> None:
    recipe = RECIPES[name]
    if recipe.over:
        build(recipe.over)
    if is_built(name):
        return
    print(f"Building {folder(name)}", file=sys.stderr, flush=True)
    run(find_python(recipe.python), "-m", "venv", "--clear", folder(name))
    if recipe.over:
        packages = Path("lib", f"python{recipe.python}", "site-packages")
        (folder(name) / packages / "behind.pth").write_text(f"{folder(recipe.over) / packages}\n")
    install = (interpreter(name), "-m", "pip", "install", "--quiet")
    # GluonNLP is compiled as it installs, against the NumPy and Cython that are already there.
    run(*install, "--no-deps", "--no-build-isolation", *recipe.pinned.split())
    if recipe.resolved:
        run(*install, "--only-binary", ":all:", *recipe.resolved.split())
    (folder(name) / "recipe.txt").write_text(repr(recipe))


def find_python(version: str) -> Path:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    # pyenv comes first: its shim on PATH is there even where it refuses to run.
    found = [*sorted(pyenv.glob(f"versions/{version}.*/bin/python")), shutil.which(f"python{version}")]
    if found[0] is None:
        sys.exit(f"error: Python {version} was not found. Install it, as with: pyenv install {version}")
    return Path(found[0])


def run(*command: str | Path) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if subprocess.run(command, env=environment, check=False).returncode:
        sys.exit(f"error: this failed, for the reason above: {' '.join(map(str, command))}")


def main(names: list[str]) -> int:
    if any(name not in RECIPES for name in names):
        print(f"{__doc__}\nThe names are: {', '.join(RECIPES)}", file=sys.stderr)
        return 0 if names[0] in ("-h", "--help") else 2
    for name in names or RECIPES:
        build(name)
        print(f"{name:16}{interpreter(name)}")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
