"""Keeps standard output for the report, and standard error free of noise."""

from __future__ import annotations

import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from stillsame.cli.outputs import Outputs
from stillsame.core import progress
from stillsame.core.interrupts import orderly_interrupts
from stillsame.errors import OutOfResources, one_line
from stillsame.report import Report, markdown, project
from stillsame.report.project import Entry
from stillsame.report.text import render, render_project
from stillsame.wording import printable

Result = TypeVar("Result")

_EXIT_CODES = {"same": 0, "differs": 1, "error": 2, "inconclusive": 3}
_OUR_FAULT = 4
_QUIET_ENVIRONMENT = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}


def run_and_print(work: Callable[[], Report], title: str, outputs: Outputs) -> int:
    """Print the report that `work` returns, and give its exit code."""
    report = quietly(work)
    return _finish([Entry(title, report)], report.to_dict(), render(report), outputs)


def run_and_print_all(work: Callable[[], list[Entry]], outputs: Outputs) -> int:
    entries = quietly(work)
    return _finish(entries, project.to_dict(entries), render_project(entries), outputs)


def _finish(entries: list[Entry], data: object, text: Text, outputs: Outputs) -> int:
    if outputs.as_markdown:
        _write(markdown.render(entries))
    else:
        print_result(data, text, as_json=outputs.as_json)
    with orderly_interrupts(), _quiet_libraries():
        outputs.write_files(entries)
    return (
        _OUR_FAULT if any(entry.our_fault for entry in entries) else _EXIT_CODES[project.verdict_of(entries)]
    )


def quietly(work: Callable[[], Result]) -> Result:
    with orderly_interrupts(), _prints_to_stderr(), _quiet_libraries(), _progress_bar():
        return work()


def print_result(data: object, text: Text, *, as_json: bool) -> None:
    _write(json.dumps(data, indent=2) + "\n" if as_json else _as_text(text))


def _as_text(text: Text) -> str:
    console = Console(force_terminal=sys.stdout.isatty(), soft_wrap=True)
    with console.capture() as capture:
        console.print(text)
    return capture.get()


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except OSError as error:
        # Python would raise again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # then the reader, such as `head`, has had enough
            raise OutOfResources(
                f"The report could not be written to standard output ({one_line(error, 120)}). "
                "Free some space, or send it elsewhere."
            ) from None


@contextmanager
def _prints_to_stderr() -> Iterator[None]:
    # The descriptor too, since compiled code and child processes write past sys.stdout.
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    for name, value in _QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    logging.disable(logging.ERROR)
    try:
        # Recorded as well as ignored, because libraries put filters of their own in front at import.
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _progress_bar() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    columns = BarColumn(bar_width=24), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=None)

        def show(activity: str, done: int | None, total: int | None) -> None:
            bar.update(task, description=printable(activity), completed=done, total=total)

        with progress.listening(show):
            yield
