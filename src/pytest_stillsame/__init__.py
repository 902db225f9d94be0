"""The pytest plugin. It stands apart from `stillsame`, so a run that does not use it imports nothing."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Generator
from typing import Any

import pytest

from pytest_stillsame.snapshots import CollectedNames, ModelSnapshot, SnapshotUsage

_NAMES = "stillsame-collected-names"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("stillsame").addoption(
        "--stillsame-update",
        action="store_true",
        help="Write the model snapshots that are missing or differ.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(SnapshotUsage(config))
    config.pluginmanager.register(CollectedNames(), _NAMES)


@pytest.fixture
def model_snapshot(request: pytest.FixtureRequest) -> ModelSnapshot:
    """`model_snapshot(model, inputs)` fails unless the model is the same as its trace beside the test."""
    names: Any = request.config.pluginmanager.get_plugin(_NAMES)
    update = request.config.getoption("stillsame_update")
    return ModelSnapshot(request.node, update=update, shares_name=names.is_shared(request.node))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    """pytest cuts a value's text to one short line, so the report is added whole."""
    result = (yield).get_result()
    report_type = getattr(sys.modules.get("stillsame"), "Report", None)
    if not (report_type and call.excinfo and call.excinfo.type is AssertionError):
        return
    frame, _ = list(traceback.walk_tb(call.excinfo.tb))[-1]
    named = re.findall(r"\w+", str(call.excinfo.traceback[-1].statement))
    # The rewritten assert keeps each value that it worked out in a variable of its own.
    values = (
        value for name, value in frame.f_locals.items() if name.startswith("@py_assert") or name in named
    )
    for report in {id(value): value for value in values if isinstance(value, report_type)}.values():
        if hasattr(result.longrepr, "addsection"):
            result.longrepr.addsection("stillsame", str(report))
