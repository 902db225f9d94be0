"""The `model_snapshot` fixture, where its traces are kept, and which of them are written or unused."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from stillsame import Report

SUFFIX = ".trace"
# Not pytest's stash: the plugin is loaded by whatever pytest is installed, and pytest 6 has none.
_USED = "_stillsame_snapshots"
"""On a test: the traces that it asked for, and whether each was written."""
_LONGEST_NAME = 100
_UPDATE = "pytest --stillsame-update"
_NARROWING = ("keyword", "markexpr", "deselect", "lf", "stepwise")


def folder_of(test_file: Path) -> Path:
    # Not __snapshots__: syrupy takes whatever it finds there for its own, and deletes it as unused.
    return test_file.parent / "__traces__" / test_file.stem


def file_name(text: str) -> str:
    """Readable, but two texts may share it: `a::b` and `a.b`, or `A` and `a` where case is ignored."""
    name = text.replace("::", ".")
    plain = re.sub(r"[^A-Za-z0-9_.\[\]-]", "_", name)[:_LONGEST_NAME]
    parameters = name.partition("[")[2]
    if plain == name and parameters == parameters.lower():
        return plain
    return f"{plain}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def _within_file(node_id: str) -> str:
    return re.sub(r"@[^\]]*$", "", node_id.partition("::")[2])  # less an xdist group


def stem_of(node_id: str) -> str:
    return file_name(_within_file(node_id))


class CollectedNames:
    """Which tests and classes would share a file name, counting those that this run leaves out."""

    def __init__(self) -> None:
        self._ids: dict[tuple[str, str], set[str]] = {}

    @pytest.hookimpl(hookwrapper=True, trylast=True)  # before --last-failed drops any
    def pytest_make_collect_report(self) -> Generator[None, Any, None]:
        for node in (yield).get_result().result or ():
            if "::" in node.nodeid:
                self._ids.setdefault(self._key(node.nodeid), set()).add(node.nodeid)

    def is_shared(self, test: pytest.Item) -> bool:
        return any(len(self._ids.get(self._key(node.nodeid), ())) > 1 for node in test.listchain())

    @staticmethod
    def _key(node_id: str) -> tuple[str, str]:
        return node_id.partition("::")[0], stem_of(node_id).lower()


class ModelSnapshot:
    def __init__(self, test: pytest.Item, *, update: bool, shares_name: bool) -> None:
        self._test, self._update, self._shares_name = test, update, shares_name
        self._used: list[tuple[str, bool]] = vars(test).setdefault(_USED, [])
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
        from stillsame.core.drafts import temporary_folder
        from stillsame.traces.file import read_trace, write_trace

        path = self._path(name)
        self._used.append((str(path), False))
        if not (self._update or path.exists()):
            pytest.fail(
                f"There is no snapshot at {path}. Write it with {_UPDATE}, and commit it.", pytrace=False
            )
        with temporary_folder() as folder:
            now = folder / "now"
            stillsame.record(model, inputs, now, batches=batches, reset=reset)
            try:
                report = stillsame.diff(path, now, accept=accept, tolerance=tolerance)
                if report:  # so an update leaves a trace alone that differs by rounding
                    return report
                problem = f"{report}\n\nIf the change is meant, run {_UPDATE}."
            except stillsame.UsageError as error:
                problem = f"{error}\n\nSeed the inputs. If they changed on purpose, run {_UPDATE}."
            if not self._update:
                try:
                    read_trace(path)
                except stillsame.UsageError as error:
                    pytest.fail(f"The snapshot cannot be read. {error}", pytrace=False)
                pytest.fail(f"The model does not match its snapshot, {path}.\n\n{problem}", pytrace=False)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_trace(read_trace(now), path)
            self._used[-1] = (str(path), True)
            return stillsame.diff(path, now)

    def _path(self, name: str | None) -> Path:
        """A name that two snapshots would share is still read, but each is written under one of its own."""
        name = name or (str(len(self._names) + 1) if self._names else "")
        if name in self._names:
            pytest.fail(f"This test has two snapshots named {name!r}. Give each its own name.", pytrace=False)
        label = file_name(name)
        shared = self._shares_name or label.lower() in (file_name(other).lower() for other in self._names)
        self._names.append(name)
        folder = folder_of(Path(getattr(self._test, "path", None) or self._test.fspath))
        stem = f"{stem_of(self._test.nodeid)}{label and '+'}{label}"
        digest = hashlib.sha256(ascii((_within_file(self._test.nodeid), name)).encode()).hexdigest()[:8]
        plain, own = folder / f"{stem}{SUFFIX}", folder / f"{stem}+id={digest}{SUFFIX}"
        if own.exists():
            return own
        if not shared:
            return plain
        # By the listing, since `exists` may ignore case.
        return plain if not self._update and plain.name in (p.name for p in folder.glob("*")) else own


class SnapshotUsage:
    """All that it learns comes through test reports, which xdist's workers send to the one that prints."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._used: dict[Path, bool] = {}
        self._passed: dict[str, bool] = {}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if used := getattr(item, _USED, None):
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
                passed: dict[str, bool] = {}
                for test in tests:
                    passed[stem_of(test)] = passed.get(stem_of(test), True) and self._passed[test]
                owners = ((path, path.name.removesuffix(SUFFIX).partition("+")[0]) for path in traces)
                # Where a stem is shared, one test that ran does not speak for another that was left out.
                shared = {path.name.partition("+")[0] for path in traces if "+id=" in path.name}
                yield from (
                    path
                    for path, owner in owners
                    if path not in self._used and passed.get(owner, whole) and (whole or owner not in shared)
                )
        for parent in {folder.parent for folder in folders}:
            orphans = parent.glob(f"*/*{SUFFIX}")
            yield from (path for path in orphans if not (parent.parent / f"{path.parent.name}.py").exists())
