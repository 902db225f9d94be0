"""Second interpreters that have no stillsame in them, and the command run against one."""

import functools
import site
import sys
import venv
from pathlib import Path

import pytest
import torch
from backends import contract
from cli.conftest import Outcome

from stillsame.cli import main
from stillsame.core.runner import Inputs
from stillsame.targets.load import load_target
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Trust

MODELS = Path(__file__).parent / "models"


def environment(folder, wanted):
    """A virtual environment with links to those of this one's packages that `wanted` accepts."""
    venv.create(folder, symlinks=True)
    packages = folder / "lib" / f"python{sys.version_info[0]}.{sys.version_info[1]}" / "site-packages"
    # Those that it inherits come first, so that its own win.
    sites = filter(Path.is_dir, map(Path, reversed(site.getsitepackages())))
    for entry in {entry.name: entry for folder in sites for entry in folder.iterdir()}.values():
        if wanted(entry.name) and "stillsame" not in entry.name and entry.name != "__pycache__":
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


@pytest.fixture
def command(capfd, monkeypatch):
    """Runs the command in this process, with --json."""
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def run(*arguments):
        capfd.readouterr()
        return Outcome(main([*map(str, arguments), "--json"]), *capfd.readouterr())

    return run


@functools.cache  # a subject never changes, and each costs a process
def contract_runner(python, file, seed, epsilon):
    weights = {name: [part.tolist() for part in parts] for name, parts in contract.weights(seed).items()}
    spec = TargetSpec("file", str(file), "contract_net", {"weights": weights, "epsilon": epsilon})
    return load_target(spec, Trust(), python=python).model.runner


class WorkersContract(contract.Contract):
    """Subclasses name the `file` that builds the net, and have a fixture set `python`."""

    def runner(self, *, seed=0, epsilon=None):
        return contract_runner(self.python, self.file, seed, epsilon or contract.EPSILON)

    def inputs(self, array):
        return Inputs((torch.from_numpy(array),))

    @classmethod
    def teardown_class(cls):
        contract_runner.cache_clear()
