"""The report: plain data, with no reference to any model or tensor."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from stillsame.errors import Changed
from stillsame.report.data import DataTotals
from stillsame.report.exhibit import Exhibit

SCHEMA = 1

Verdict = Literal["same", "differs", "inconclusive"]
Status = Literal["identical", "rounding", "differs", "inconclusive", "skipped"]


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: Status
    reason: str | None = None
    resolution: float | None = field(default=None, compare=False)
    """The smallest relative change that it would have seen. None if it compares no numbers."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    check: str
    kind: str
    where: str | None
    source: str | None = None
    message: str
    confirmed: bool = False
    accepted: bool = False
    evidence: dict[str, Any] = field(default_factory=dict)
    fix: str
    exhibit: Exhibit | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, repr=False)
class Report:
    """What was checked and what was found. True only if the verdict is `same`."""

    checks: list[CheckResult]
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    environments: dict[str, dict[str, str]] = field(default_factory=dict, compare=False)
    """By side: library versions, device and numeric flags."""
    data: DataTotals | None = None
    """Over a file of examples, where the models ran on one."""

    @property
    def verdict(self) -> Verdict:
        if any(not finding.accepted for finding in self.findings):
            return "differs"
        statuses = {check.status for check in self.checks}
        return "inconclusive" if "inconclusive" in statuses or statuses <= {"skipped"} else "same"

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON data."""
        return {
            "schema": SCHEMA,
            "verdict": self.verdict,
            "checks": [_strict_json(asdict(check)) for check in self.checks],
            "findings": [_as_data(finding) for finding in self.findings],
            "notes": list(self.notes),
            **({"data": _strict_json(asdict(self.data))} if self.data else {}),
        }

    def to_html(self) -> str:
        """The report as one page that needs no network."""
        from stillsame.report import html, project

        return html.page([project.Entry("", self)])

    def _repr_html_(self) -> str:
        from stillsame.report import html

        return html.fragment(self)

    def assert_same(self) -> None:
        """Raise `Changed` unless the verdict is `same`."""
        if not self:
            raise Changed(self)

    def __bool__(self) -> bool:
        return self.verdict == "same"

    def __str__(self) -> str:
        from stillsame.report.text import render

        return render(self).plain

    # At a prompt, in a notebook or in a failed assert, the text is what the reader needs.
    __repr__ = __str__


def _as_data(finding: Finding) -> Any:
    return _strict_json({f.name: getattr(finding, f.name) for f in fields(finding) if f.name != "exhibit"})


def _strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict_json(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value
