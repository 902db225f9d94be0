"""The terminal view of a report."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from stillsame.report import prose
from stillsame.report.model import Finding, Report
from stillsame.report.project import Entry
from stillsame.wording import printable

_STYLES = {
    "same": "green",
    "identical": "green",
    "rounding": "green",
    "differs": "red",
    "error": "red",
    "inconclusive": "yellow",
    "skipped": "dim",
}


def render(report: Report) -> Text:
    """Verdict first, then each finding, then what was and was not covered."""
    lines: list[Text] = []
    if report.verdict != "differs":
        lines.append(_line((report.verdict.upper(), f"bold {_STYLES[report.verdict]}"), prose.gist(report)))
    for number, finding in enumerate(report.findings):
        if lines:
            lines.append(Text())
        lines.append(_heading(finding, first=number == 0))
        lines.extend(_line((f"  {label:<9} ", "bold"), text) for label, text in prose.details(finding))
    lines.append(Text())
    width = max((len(check.name) for check in report.checks), default=0)
    for check in report.checks:
        status = f"{check.status:<13}" if check.reason else check.status
        lines.append(_line(f"  {check.name:<{width}}  ", (status, _STYLES[check.status]), check.reason or ""))
    if resolution := prose.resolution(report):
        lines.append(_line(("resolution: ", "bold"), resolution))
    lines.extend(_line(("note: ", "bold"), note) for note in report.notes)
    return Text("\n").join(lines)


def render_project(entries: Sequence[Entry]) -> Text:
    """Each model's report, then a line for each, which is what stays on the screen."""
    lines = []
    for entry in entries:
        body = _line(f"error: {entry.error}") if entry.report is None else render(entry.report)
        lines += [_line((f"== {entry.title}", "bold")), body, Text()]
    lines += [_line((f"{e.verdict.upper():<13}", f"bold {_STYLES[e.verdict]}"), e.title) for e in entries]
    return Text("\n").join(lines)


def _line(*parts: str | tuple[str, str]) -> Text:
    # Names come from models and files, so nothing here is read as markup or as a control code.
    styled = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*((printable(text), style) for text, style in styled))


def _heading(finding: Finding, *, first: bool) -> Text:
    word, before, place, after = prose.heading(finding, first=first)
    return _line((word, "bold" if finding.accepted else "bold red"), before, (place, "bold"), after)
