import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from cli.conftest import command, workspace  # noqa: F401


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """An environment with NumPy alone: a run there starts quickly, having no torch to import."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=sys.platform != "win32")
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    return str(folder)


@pytest.fixture
def contents():
    """Every file under a folder, to show that none was touched."""
    return lambda folder: {p: (p.lstat().st_mtime_ns, p.lstat().st_size) for p in Path(folder).rglob("*")}
