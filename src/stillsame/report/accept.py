"""`accept=`: findings that the user declares intended."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from stillsame.errors import UsageError
from stillsame.report.model import CheckResult, Finding, Report

_Change = tuple[str, str | None]
"""A kind and a place."""

# The values are judged apart from these.
_OF_FORM = ("output-structure", "output-dtype")
# To accept one of these is to accept whatever is left.
_OF_THE_WHOLE_GAP = ("unexplained", "over-tolerance")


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

    def apply(self, report: Report, *, proved: bool = False) -> Report:
        """Mark the accepted findings and move them to the end.

        `proved`: the findings are known to explain the whole gap, though no experiment confirmed them.
        """
        findings = [replace(finding, accepted=self.covers(finding)) for finding in report.findings]
        # A part of the report may have been through this already, before the finding came that a rule is for.
        earlier = [note for note in report.notes if note not in map(_unmatched, self._rules)]
        report = replace(
            report,
            findings=sorted(findings, key=lambda finding: finding.accepted),
            notes=list(dict.fromkeys([*earlier, *self._remarks(findings)])),
        )
        return report if proved or report.verdict != "same" else _with_rest_of_gap(report)

    def covers(self, finding: Finding) -> bool:
        return not self._changes_left(finding)

    def _changes_left(self, finding: Finding) -> list[_Change]:
        # One finding may stand for several places; accepting the first must not hide the others.
        return [
            change for change in _changes(finding) if not any(_matches(rule, *change) for rule in self._rules)
        ]

    def _remarks(self, findings: list[Finding]) -> Iterator[str]:
        for rule in self._rules:
            if not any(_matches(rule, *change) for f in findings for change in _changes(f)):
                yield _unmatched(rule)
        for finding in findings:
            left = self._changes_left(finding)
            if 0 < len(left) < len(_changes(finding)):
                kind, place = left[0]
                what = "it" if kind == finding.kind else f"the {kind}"
                yield f"The {finding.kind} finding is not accepted: no rule covers {what} at {place}."


def _unmatched(rule: str) -> str:
    return f"The accept rule {rule!r} matched no finding."


def _changes(finding: Finding) -> list[_Change]:
    evidence = finding.evidence
    places = dict.fromkeys([finding.where, *evidence.get("also_at", ()), *evidence.get("attributes", ())])
    return [(evidence.get("other_kinds", {}).get(place, finding.kind), place) for place in places]


def _with_rest_of_gap(report: Report) -> Report:
    """An accepted cause that was not shown to be the whole cause may hide another."""
    findings = [finding for finding in report.findings if finding.check == "outputs"]
    doubtful = next((f for f in findings if not f.confirmed and f.kind not in _OF_FORM), None)
    if doubtful is None or any(finding.kind in _OF_THE_WHOLE_GAP for finding in findings):
        return report
    reason = (
        f"the accepted {doubtful.kind} finding is not shown to be the only change, and may hide another; "
        "make the same change in the reference, or record a new trace"
    )
    checks = [
        CheckResult(check.name, "inconclusive", reason) if check.name == "outputs" else check
        for check in report.checks
    ]
    return replace(report, checks=checks)


def _matches(rule: str, kind: str, place: str | None) -> bool:
    wanted, has_place, glob = rule.partition(":")
    if wanted != kind:
        return False
    # Equality first: a place such as `blocks[0]` is not a glob that matches itself.
    return not has_place or (place is not None and (place == glob or fnmatchcase(place, glob)))
