import importlib
import os
import signal
import tempfile

import pytest
from cli.conftest import command  # noqa: F401
from targets.target_fixtures import workspace  # noqa: F401

collect_ignore_glob = [] if os.name == "posix" else ["test_*.py"]  # they need signals and resource limits


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder for temporary files, of this process and of those that it starts."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiler"))  # that one is torch's to keep
    importlib.import_module("torch._dynamo")
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def _hearing():
    """A test run started in the background is deaf to Ctrl-C, and so is all that it starts."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
