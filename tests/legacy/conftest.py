"""The original libraries, in the environments that scripts/legacy_environments.py builds."""

import runpy
from pathlib import Path

import pytest
from interpreters.environments import command  # noqa: F401

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "legacy_environments.py"))


def pytest_collection_modifyitems(config, items):
    """Not through addopts, which any other -m would override."""
    if "legacy" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("legacy")])
        items[:] = [item for item in items if not item.get_closest_marker("legacy")]


@pytest.fixture
def legacy():
    """Gives an environment's interpreter. A missing one fails: a skip would read as a pass."""

    def interpreter(name):
        if not SCRIPT["is_built"](name):
            pytest.fail(f"Build it first: python scripts/legacy_environments.py {name}", pytrace=False)
        return SCRIPT["interpreter"](name)

    return interpreter
