"""`accept=`: findings that the user declares intended."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from stillsame.errors import UsageError
from stillsame.report.model import Finding, Report


class AcceptRules:
    """Rules of the form `kind` or `kind:where-glob`."""

    def __init__(self, rules: str | Iterable[str] | None) -> None:
        if rules is None:
            rules = []
        self._rules = list(rules) if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]
        for rule in self._rules:
            if not isinstance(rule, str) or not rule.partition(":")[0]:
                raise UsageError(
                    f"{rule!r} is not an accept rule. Write a finding's kind, alone or with a place, "
                    "as in 'setting' or 'setting:encoder.*'."
                )

    def apply(self, report: Report) -> Report:
        """Mark the accepted findings and move them to the end."""
        findings = [replace(finding, accepted=self.covers(finding)) for finding in report.findings]
        return replace(
            report,
            findings=sorted(findings, key=lambda finding: finding.accepted),
            notes=[*report.notes, *self._remarks(findings)],
        )

    def covers(self, finding: Finding) -> bool:
        return not self._places_left(finding)

    def _places_left(self, finding: Finding) -> list[str | None]:
        # One finding may stand for several places; accepting the first must not hide the others.
        return [
            place
            for place in _places(finding)
            if not any(_matches(rule, finding.kind, place) for rule in self._rules)
        ]

    def _remarks(self, findings: list[Finding]) -> Iterator[str]:
        for rule in self._rules:
            if not any(_matches(rule, f.kind, place) for f in findings for place in _places(f)):
                yield f"The accept rule {rule!r} matched no finding."
        for finding in findings:
            left = self._places_left(finding)
            if 0 < len(left) < len(_places(finding)):
                yield f"The {finding.kind} finding is not accepted: no rule covers it at {left[0]}."


def _places(finding: Finding) -> list[str | None]:
    return [finding.where, *finding.evidence.get("also_at", [])]


def _matches(rule: str, kind: str, place: str | None) -> bool:
    wanted, has_place, glob = rule.partition(":")
    if wanted != kind:
        return False
    # Equality first: a place such as `blocks[0]` is not a glob that matches itself.
    return not has_place or (place is not None and (place == glob or fnmatchcase(place, glob)))
