"""The `model_snapshot` fixture, where its traces are kept, and which of them are written or unused."""

from __future__ import annotations

import hashlib
import re
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from stillsame import Report

SUFFIX = ".trace"
USED = pytest.StashKey[list[tuple[str, bool]]]()
"""The traces that a test asked for, and whether each was written."""
_LONGEST_NAME = 100
_UPDATE = "pytest --stillsame-update"
_NARROWING = ("keyword", "markexpr", "deselect", "lf", "stepwise")


def folder_of(test_file: Path) -> Path:
    # Not __snapshots__: syrupy takes whatever it finds there for its own, and deletes it as unused.
    return test_file.parent / "__traces__" / test_file.stem


def file_name(text: str) -> str:
    """Unlike texts give unlike names, on file systems that ignore case too."""
    name = text.replace("::", ".")
    plain = re.sub(r"[^A-Za-z0-9_.\[\]-]", "_", name)[:_LONGEST_NAME]
    parameters = name.partition("[")[2]
    if plain == name and parameters == parameters.lower():
        return plain
    return f"{plain}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def stem_of(node_id: str) -> str:
    return file_name(re.sub(r"@[^\]]*$", "", node_id.partition("::")[2]))  # less an xdist group


class ModelSnapshot:
    def __init__(self, test: pytest.Item, *, update: bool) -> None:
        self._test, self._update = test, update
        self._used = test.stash.setdefault(USED, [])
        self._names: list[str] = []

    def __call__(
        self,
        model: object,
        inputs: object,
        *,
        name: str | None = None,
        batches: Iterable[object] | None = None,
        reset: Callable[[Any], object] | None = None,
        accept: str | Iterable[str] | None = None,
        tolerance: float | None = None,
    ) -> Report:
        """`name` tells several snapshots of one test apart. Without it, they go by their order."""
        __tracebackhide__ = True
        import stillsame

        path = self._path(name)
        self._used.append((str(path), False))
        if not (self._update or path.exists()):
            pytest.fail(
                f"There is no snapshot at {path}. Write it with {_UPDATE}, and commit it.", pytrace=False
            )
        with tempfile.TemporaryDirectory() as folder:
            now = Path(folder) / "now"
            stillsame.record(model, inputs, now, batches=batches, reset=reset)
            try:
                report = stillsame.diff(path, now, accept=accept, tolerance=tolerance)
                if report:  # so an update leaves a trace alone that differs by rounding
                    return report
                problem = f"{report}\n\nIf the change is meant, run {_UPDATE}."
            except stillsame.UsageError as error:
                problem = f"{error}\n\nSeed the inputs. If they changed on purpose, run {_UPDATE}."
            if not self._update:
                pytest.fail(f"The model does not match its snapshot, {path}.\n\n{problem}", pytrace=False)
            from stillsame.traces.file import read_trace, write_trace

            path.parent.mkdir(parents=True, exist_ok=True)
            write_trace(read_trace(now), path)
            self._used[-1] = (str(path), True)
            return stillsame.diff(path, now)

    def _path(self, name: str | None) -> Path:
        label = file_name(name) if name else str(len(self._names) + 1) if self._names else ""
        if label in self._names:
            pytest.fail(
                f"This test has two snapshots named {label!r}. Give each its own name.", pytrace=False
            )
        self._names.append(label)
        return folder_of(self._test.path) / f"{stem_of(self._test.nodeid)}{label and '+'}{label}{SUFFIX}"


class SnapshotUsage:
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
