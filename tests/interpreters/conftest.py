import os

import pytest
from interpreters.environments import command, environment  # noqa: F401

collect_ignore_glob = [] if os.name == "posix" else ["test_*.py"]  # the environments are made of links


@pytest.fixture(scope="session")
def with_numpy(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("numpy"), lambda name: name.startswith("numpy"))


@pytest.fixture(scope="session")
def with_torch(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("torch"), lambda name: True)
