"""Where a command's reports go: one view on standard output, and others into files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from stillsame.core.drafts import drafted
from stillsame.errors import UsageError
from stillsame.report import junit
from stillsame.report.project import Entry
from stillsame.wording import listing, printable

_PATH = click.Path(path_type=Path)
OUTPUT_OPTIONS = (
    click.option("--markdown", is_flag=True, help="Print the report as Markdown."),
    click.option(
        "--html", type=_PATH, metavar="FILE", help="Also write the report as a web page, with plots."
    ),
    click.option("--junit", type=_PATH, metavar="FILE", help="Also write the report as JUnit XML."),
    click.option(
        "--repro",
        type=_PATH,
        metavar="DIR",
        help="Save the faulty layer's inputs and outputs, for a bug report.",
    ),
)


@dataclass(frozen=True)
class Outputs:
    as_json: bool = False
    as_markdown: bool = False
    html: Path | None = None
    junit: Path | None = None
    repro: Path | None = None

    @classmethod
    def of(cls, options: dict[str, Any]) -> Outputs:
        """Checked before the work, which may take minutes."""
        if options["as_json"] and options["markdown"]:
            raise UsageError("--json and --markdown both take standard output. Give one of them.")
        paths = {name: options[name].absolute() for name in ("html", "junit", "repro") if options[name]}
        if len(set(paths.values())) < len(paths):
            raise UsageError("--html, --junit and --repro name the same path. Give each its own.")
        for name, path in paths.items():
            if name != "repro" and path.is_dir():
                raise UsageError(f"--{name} {path} is a folder. Name a file.")
            if name == "repro" and path.exists() and not _is_ours_or_empty(path):
                raise UsageError(f"--repro {path} holds other things. Name a new or empty folder.")
            if not next(parent for parent in path.parents if parent.exists()).is_dir():
                raise UsageError(f"--{name} {path} lies inside a file. Name a path in a folder.")
        return cls(options["as_json"], options["markdown"], **paths)

    def write_files(self, entries: Sequence[Entry]) -> None:
        if self.html:
            from stillsame.report.html import page

            _write(self.html, page(entries).encode())
        if self.junit:
            _write(self.junit, junit.render(entries).encode())
        if self.repro:
            _write_repro(self.repro, entries)


def _is_ours_or_empty(folder: Path) -> bool:
    return folder.is_dir() and (not any(folder.iterdir()) or any(folder.glob("**/finding.txt")))


def _write_repro(folder: Path, entries: Sequence[Entry]) -> None:
    from stillsame.report.repro import repro_files

    for number, entry in enumerate(entries, 1):
        own = folder / str(number) if len(entries) > 1 else folder
        files = {} if entry.report is None else repro_files(entry.report)
        for name, content in files.items():
            _write(own / name, content)
        done = (
            f"wrote {listing(own / name for name in files if name in ('repro.py', 'inputs.npz'))}"
            if files
            else "--repro wrote nothing, as no layer has two results to show"
        )
        if files or entry.verdict == "differs":
            click.echo(printable(f"{entry.title}: {done}"), err=True)


def _write(path: Path, content: bytes) -> None:
    with drafted(path) as draft:
        draft.write_bytes(content)
