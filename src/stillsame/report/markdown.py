"""The Markdown view, for a pull request or a job summary."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from stillsame.report import prose
from stillsame.report.model import Report
from stillsame.report.project import Entry
from stillsame.wording import printable

# With these escaped, nothing is markup, a link, an emoji or mathematics. Inside a word, `_` is plain.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|[\w+-]+:)|(?<=www)\.")


def render(entries: Sequence[Entry]) -> str:
    return "\n".join(line for entry in entries for line in _section(entry))


def _section(entry: Entry) -> Iterator[str]:
    gist = prose.gist(entry.report) if entry.report is not None and entry.verdict != "differs" else ""
    yield f"### {entry.verdict.upper()}{_text(gist)} ({_text(entry.title)})\n"
    yield from _body(entry.report) if entry.report is not None else [f"> {_text(entry.error or '')}\n"]


def _body(report: Report) -> Iterator[str]:
    for number, finding in enumerate(report.findings):
        word, before, place, after = prose.heading(finding, first=number == 0)
        yield f"**{word}**{_text(before)}{_code(place)}{_text(after)}\n"
        yield from (f"- **{label or 'then'}:** {_text(text)}" for label, text in prose.details(finding))
        yield ""
    yield "| Check | Status | Reason |\n|---|---|---|"
    for check in report.checks:
        yield f"| {_text(check.name)} | {check.status} | {_text(check.reason or '')} |"
    yield ""
    if resolution := prose.resolution(report):
        yield f"Resolution: {resolution}\n"
    yield from (f"Note: {_text(note)}\n" for note in report.notes)


def _text(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", printable(text))


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {printable(text)} {fence}" if "`" in text else f"`{printable(text)}`" if text else ""
