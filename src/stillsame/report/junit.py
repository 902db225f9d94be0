"""The JUnit XML view: a suite for each report, and a case for each check."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree import ElementTree

from stillsame.report import prose
from stillsame.report.model import CheckResult, Finding, Report
from stillsame.report.project import Entry
from stillsame.wording import printable

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(entries: Sequence[Entry]) -> str:
    root = ElementTree.Element("testsuites", name="stillsame")
    for entry in entries:
        title = printable(entry.title)
        suite = ElementTree.SubElement(root, "testsuite", name=title)
        for name, outcome, message, text in _cases(entry):
            case = ElementTree.SubElement(suite, "testcase", classname=title, name=printable(name))
            if outcome:
                ElementTree.SubElement(case, outcome, message=printable(message)).text = text
    for element in (root, *root):
        element.attrib.update({key: str(len(list(element.iter(tag)))) for key, tag in _COUNTED.items()})
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _cases(entry: Entry) -> list[tuple[str, str | None, str, str]]:
    report = entry.report
    if report is None:
        return [("load", "error", entry.error or "", "")]
    cases = [(check.name, *_outcome(check, report)) for check in report.checks]
    if not report and not any(case[1] in ("failure", "error") for case in cases):
        cases.append(("verdict", "error", report.verdict + prose.gist(report), ""))  # never green unless same
    return cases


def _outcome(check: CheckResult, report: Report) -> tuple[str | None, str, str]:
    own = [f for f in report.findings if not f.accepted and check.name in f.evidence.get("checks", [f.check])]
    if own:
        return "failure", own[0].message, "\n\n".join(map(_text, own))
    return {"inconclusive": "error", "skipped": "skipped"}.get(check.status), check.reason or "", ""


def _text(finding: Finding) -> str:
    lines = ["".join(prose.heading(finding, first=True)), *(f"{k:<9} {v}" for k, v in prose.details(finding))]
    return "\n".join(map(printable, lines))
