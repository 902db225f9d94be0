"""The terminal view of a report."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from stillsame.report.model import Finding, Report
from stillsame.wording import count, listing, printable, scientific

_STYLES = {
    "same": "green",
    "identical": "green",
    "rounding": "green",
    "differs": "red",
    "inconclusive": "yellow",
    "skipped": "dim",
}


def render(report: Report) -> Text:
    """Verdict first, then each finding, then what was and was not covered."""
    lines: list[Text] = []
    if report.verdict != "differs":
        lines.append(_line((report.verdict.upper(), f"bold {_STYLES[report.verdict]}"), _summary(report)))
    for number, finding in enumerate(report.findings):
        if lines:
            lines.append(Text())
        lines.append(_heading(finding, first=number == 0))
        lines.extend(_line((f"  {label:<9} ", "bold"), text) for label, text in _details(finding))
    lines.append(Text())
    width = max((len(check.name) for check in report.checks), default=0)
    for check in report.checks:
        status = f"{check.status:<13}" if check.reason else check.status
        lines.append(_line(f"  {check.name:<{width}}  ", (status, _STYLES[check.status]), check.reason or ""))
    lines.extend(_line(("note: ", "bold"), note) for note in report.notes)
    return Text("\n").join(lines)


def _line(*parts: str | tuple[str, str]) -> Text:
    # Names come from models and files, so nothing here is read as markup or as a control code.
    styled = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*((printable(text), style) for text, style in styled))


def _summary(report: Report) -> str:
    statuses = [check.status for check in report.checks]
    if report.verdict == "inconclusive":
        undecided = [check.name for check in report.checks if check.status == "inconclusive"]
        return f": could not decide {listing(undecided)}" if undecided else ": nothing was compared"
    if report.findings:
        return f": apart from {count(len(report.findings), 'accepted finding')}"
    return ": rounding alone" if "rounding" in statuses else ": identical results"


def _heading(finding: Finding, *, first: bool) -> Text:
    word = ("ACCEPTED", "bold") if finding.accepted else ("DIFFERS" if first else "ALSO", "bold red")
    evidence = finding.evidence
    context = f" {evidence['when']}" if "when" in evidence else ""
    if finding.where is None:
        return _line(word, context, f": in {finding.source}" if finding.source else ": the place is unknown")
    about = ", ".join(part for part in (evidence.get("layer_type"), finding.source) if part)
    return _line(
        word,
        f"{context}: {'first ' if first and 'input' in evidence else ''}at ",
        (finding.where or "the top level of the model", "bold"),
        f" ({about})" if about else "",
        f", whose {evidence.get('given', 'input')} was equal"
        if evidence.get("input") == "equal" and finding.where
        else "",
    )


def _details(finding: Finding) -> Iterator[tuple[str, str]]:
    evidence = finding.evidence
    yield "cause", f"{finding.message} [{finding.kind}]"
    if "also_at" in evidence:
        yield "also at", listing(evidence["also_at"], limit=3)
    if size := "; ".join(_sizes(evidence)):
        yield "size", size
    if predictions := evidence.get("predictions"):
        yield (
            "effect",
            f"{predictions['changed']} of {count(predictions['total'], 'top-1 prediction')} changed; "
            f"mean KL divergence {scientific(predictions['kl'])}",
        )
    for number, frame in enumerate(evidence.get("traceback", [])):
        yield "" if number else "raised in", frame
    if "proof" in evidence:
        yield "evidence", f"{'confirmed' if finding.confirmed else 'not confirmed'}: {evidence['proof']}"
    yield "fix", finding.fix


def _sizes(evidence: dict[str, Any]) -> Iterator[str]:
    def measured(key: str) -> bool:
        return evidence.get(key) is not None and math.isfinite(evidence[key])

    if measured("gap"):
        size = f"relative gap {scientific(evidence['gap'])} in {evidence['output']}"
        if measured("rounding"):
            size += f", beside the model's own rounding of {scientific(evidence['rounding'])}"
        yield size
    if measured("float64_gap"):
        yield f"{scientific(evidence['float64_gap'])} in float64"
    if measured("layer_gap"):
        yield f"{scientific(evidence['layer_gap'])} at this layer"
