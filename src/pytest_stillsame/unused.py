"""Lists the snapshots that were written, and those that no test uses any more."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_stillsame.snapshots import SUFFIX, USED, folder_of, stem_of

_NARROWING = ("keyword", "markexpr", "deselect", "lf", "stepwise")


class Ledger:
    """All that it learns comes through test reports, which xdist's workers send to the one that prints."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._used: dict[Path, bool] = {}
        self._passed: dict[str, bool] = {}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if used := item.stash.get(USED, None):
            report.stillsame_snapshots = list(used)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._passed[report.nodeid] = self._passed.get(report.nodeid, True) and report.passed
        self._used.update(
            (Path(path), written) for path, written in getattr(report, "stillsame_snapshots", ())
        )

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        written = sorted(path for path, is_written in self._used.items() if is_written)
        stopped = exitstatus not in (0, 1) or (exitstatus == 1 and bool(self._config.getoption("maxfail")))
        unused = sorted(self._unused(stopped=stopped))
        if written or unused:
            terminalreporter.section("model snapshots")
        for words, paths in (("written", written), ("unused, and safe to delete", unused)):
            for path in paths:
                terminalreporter.line(f"{words}: {self._shown(path)}")

    def _shown(self, path: Path) -> str:
        root = self._config.invocation_params.dir
        return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()

    def _unused(self, *, stopped: bool) -> Iterator[Path]:
        """A snapshot is not called unused because its test was skipped, failed or left out."""
        config = self._config
        narrowed = any(config.getoption(name, None) for name in _NARROWING)
        whole = not (stopped or narrowed or any("::" in argument for argument in config.args))
        by_file: dict[str, list[str]] = {}
        for node_id in self._passed:
            by_file.setdefault(node_id.partition("::")[0], []).append(node_id)
        folders = {folder_of(config.rootpath / file): tests for file, tests in by_file.items()}
        for folder, tests in folders.items():
            if traces := list(folder.glob(f"*{SUFFIX}")):
                passed = {stem_of(test): self._passed[test] for test in tests}
                owners = ((path, path.name.removesuffix(SUFFIX).partition("+")[0]) for path in traces)
                yield from (
                    path for path, owner in owners if path not in self._used and passed.get(owner, whole)
                )
        for parent in {folder.parent for folder in folders}:
            orphans = parent.glob(f"*/*{SUFFIX}")
            yield from (path for path in orphans if not (parent.parent / f"{path.parent.name}.py").exists())
