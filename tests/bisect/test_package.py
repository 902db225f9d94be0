"""Against wheels that the test builds, in a folder or an index on disk."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest

from stillsame.cli.bisect import releases
from stillsame.cli.bisect.programs import Interpreter
from stillsame.cli.bisect.releases import Overlays

TARGET = """
import numpy as np
import layers

def build():
    return layers.forward, np.arange(4.0)
"""


def wheel(name, version, code, *requires):
    info = f"{name}-{version}.dist-info"
    metadata = [
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
        *(f"Requires-Dist: {r}" for r in requires),
    ]
    files = {
        f"{name}.py": f"__version__ = {version!r}\n{code}",
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(f"wheels/{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in {**files, f"{info}/RECORD": "".join(f"{path},,\n" for path in files)}.items():
            archive.writestr(path, text)


@pytest.fixture(autouse=True)
def _releases(workspace, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    here = Path.cwd()
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": 1, "UV_FIND_LINKS": here / "wheels"}
    for name, value in {**settings, "STILLSAME_CACHE": here / "cache", "UV_CACHE_DIR": here / "uv"}.items():
        monkeypatch.setenv(name, str(value))
    Path("wheels").mkdir()
    Path("target.py").write_text(TARGET)
    wheel("layers", "1.0", "forward = lambda x: x * 2")
    wheel("layers", "1.2", "forward = lambda x: x + x")
    Path("wheels/layers-1.3-py3-none-any.whl").write_text("no archive")
    wheel("layers", "1.4rc1", "forward = lambda x: x * 7")
    needs = "helper<2", "torch", "absent; extra == 'more'"
    wheel("layers", "1.10.post0", "from helper import FACTOR\nforward = lambda x: x * FACTOR", *needs)
    wheel("helper", "1.0", "FACTOR = 3")
    wheel("helper", "2.0", "")
    wheel("torch", "9.0", "raise SystemExit('it must never be fetched')")


def test_the_first_bad_release_is_found_past_one_that_does_not_install(command, python, contents):
    before = contents(python)
    arguments = "--package", "layers", "--good", "1.0", "--bad", "1.10", "--python", python, "--json"
    outcome = command("bisect", "target.py:build", *arguments)
    found = outcome.report["bisect"]
    assert (outcome.code, found["last_good"], found["suspects"]) == (1, "1.2", ["1.3", "1.10.post0"])
    assert "does not install" in found["skipped"]["1.3"]
    assert (
        "layers 1.10.post0 ran with helper 1.0, which it needs and the environment lacks."
        in outcome.report["notes"]
    )
    assert contents(python) == before
    assert sorted(path.name for path in Path("cache").glob("*/*/*/*.py")) == ["helper.py", *["layers.py"] * 3]


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_either_installer_makes_an_overlay_and_the_cache_keeps_it(python, monkeypatch, installer):
    if installer == "pip":
        monkeypatch.setattr(releases, "_find_uv", lambda: None)
    else:
        pytest.importorskip("uv")
    interpreter = Interpreter.at(Path(python, "bin", "python"))
    overlays = Overlays(interpreter, releases.Index(interpreter))
    (folder,) = overlays.of("layers", "1.2").values()
    assert (folder / "layers-1.2.dist-info" / "INSTALLER").read_text().strip() == installer
    shutil.rmtree("wheels")
    assert overlays.of("layers", "1.2") == {"layers 1.2": folder}


@pytest.mark.parametrize(
    ("package", "good", "message"),
    [
        ("layers==1", "1.0", "no package's name"),
        ("layers", "first", "not a version"),
        ("layers", "1.1", "has no release 1.1. The nearest are 1.0, 1.2 and 1.3"),
    ],
)
def test_a_bad_request_is_refused(command, python, package, good, message):
    arguments = "--package", package, "--good", good, "--bad", "1.2", "--python", python
    outcome = command("bisect", "target.py:build", *arguments)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


@pytest.fixture
def yanked(monkeypatch):
    """An index in which 1.2 and 2.0, the first to differ, are yanked."""
    wheel("layers", "2.0", "forward = lambda x: x * 3")
    wheel("layers", "2.1", "forward = lambda x: x * 3")
    marks = {"1.0": "", "1.2": "data-yanked", "2.0": 'data-yanked="broken"', "2.1": ""}
    files = {f"layers-{version}-py3-none-any.whl": mark for version, mark in marks.items()}
    links = [f'<a href="../../wheels/{file}" {mark}>{file}</a>' for file, mark in files.items()]
    Path("index/layers").mkdir(parents=True)
    Path("index/layers/index.html").write_text("<!DOCTYPE html>" + "\n".join(links))
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.delenv("UV_FIND_LINKS")
    monkeypatch.setenv("PIP_INDEX_URL", Path("index").absolute().as_uri())
    monkeypatch.setenv("UV_NO_CONFIG", "1")


@pytest.mark.usefixtures("yanked")
def test_yanked_releases_are_searched_as_ends_and_between_them(command, python):
    arguments = "--package", "layers", "--good", "1.2", "--bad", "2.1", "--python", python, "--json"
    found = command("bisect", "target.py:build", *arguments).report["bisect"]
    assert found == {"last_good": "1.2", "first_bad": "2.0", "suspects": ["2.0"], "skipped": {}}
