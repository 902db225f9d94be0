"""What one check found, and how the results of several make a report."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from stillsame.comparison.causes import finding_for
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.fault import Fault
from stillsame.errors import NotApplicable, NothingToCheck, Unsupported
from stillsame.report import CheckResult, Finding, Report, Status
from stillsame.wording import listing

# An undecided part outranks a finding, which may yet be accepted.
_SEVERITY: tuple[Status, ...] = ("skipped", "identical", "rounding", "differs", "inconclusive")
_UNDECIDED = ("skipped", "inconclusive")


@dataclass
class Result:
    status: Status
    reason: str | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unsupported: bool = False
    """It applies, but all or part of it cannot run on this version of torch."""
    faults: list[Fault] = field(default_factory=list)
    """What the findings were worded from, for a check that can add to the evidence."""
    nothing_to_check: bool = False
    """The check has no meaning for this model, so nothing is lost without it."""
    resolution: float | None = None
    """The smallest relative change that would have been seen, where the check compares numbers."""

    def __post_init__(self) -> None:
        assert self.findings or self.status != "differs", "a difference needs a finding"

    @property
    def agrees(self) -> bool:
        return self.status in ("identical", "rounding")

    @classmethod
    def skipped(cls, reason: NotApplicable) -> Result:
        lacking, nothing = isinstance(reason, Unsupported), isinstance(reason, NothingToCheck)
        return cls("skipped", str(reason), unsupported=lacking, nothing_to_check=nothing)

    @classmethod
    def does_not_apply(cls, reason: str) -> Result:
        return cls.skipped(NothingToCheck(reason))

    def as_requested(self) -> Result:
        """For a check that was asked for: not done is not passed. `coverage` speaks for an unfit torch."""
        if self.status != "skipped" or self.nothing_to_check or self.unsupported:
            return self
        return replace(self, status="inconclusive", reason=f"it was asked for, but {self.reason}")

    @classmethod
    def of(cls, faults: list[Fault], labels: SideLabels, notes: Iterable[str] = ()) -> Result:
        findings = [finding_for(fault, labels) for fault in faults]
        return cls("differs", None, findings, list(notes), faults=faults)

    @classmethod
    def worst(cls, results: Iterable[Result]) -> Result:
        """Of one check on several batches, or in several parts."""
        parts = list(results)
        worst = max(parts, key=lambda result: (_SEVERITY.index(result.status), not result.nothing_to_check))
        findings = [finding for part in parts for finding in part.findings]
        notes = [note for part in parts for note in part.notes]
        lacking = [part for part in parts if part.unsupported]
        if lacking and worst.status not in ("differs", "inconclusive"):
            worst = lacking[0]
        faults = [fault for part in parts for fault in part.faults]
        resolution = max((part.resolution for part in parts if part.resolution is not None), default=None)
        return replace(
            worst,
            findings=findings,
            notes=notes,
            unsupported=bool(lacking),
            faults=faults,
            resolution=resolution,
        )


def report_of(results: dict[str, Result], layers: Collection[str] | None = None) -> Report:
    """One cause that trips several checks or batches is one finding.

    Two faults may share a layer, but not an attribute: that is any place not among `layers`.
    """
    findings: list[Finding] = []
    for name, result in results.items():
        for finding in result.findings:
            attribute = layers is not None and finding.where is not None and finding.where not in layers
            places = (
                i
                for i, f in enumerate(findings)
                if finding.where in (f.where, *f.evidence.get("also_at", ()))
            )
            index = next((i for i in places if attribute or findings[i].kind == finding.kind), None)
            if index is None:
                findings.append(finding)
                continue
            if (findings[index].kind, finding.kind) == ("unsaved-state", "detached-weights"):  # it says why
                findings[index] = replace(
                    findings[index], kind=finding.kind, message=finding.message, fix=finding.fix
                )
            if finding.check == findings[index].check:
                findings[index] = _with_places_of(findings[index], finding)
            findings[index] = also_found_by(findings[index], name)
    checks = [
        CheckResult(name, own.status, own.reason, None if own.status in _UNDECIDED else own.resolution)
        for name, own in results.items()
    ]
    # Skipped checks do not bear on the verdict, but these apply, so the model may not pass without them.
    if lacking := [name for name, result in results.items() if result.unsupported]:
        reason = f"{listing(lacking)} cannot run on this version of torch"
        checks.append(CheckResult("coverage", "inconclusive", reason))
    return Report(
        checks,
        findings,
        list(dict.fromkeys(note for result in results.values() for note in result.notes)),
    )


def also_found_by(finding: Finding, check: str) -> Finding:
    checks = finding.evidence.get("checks", [finding.check])
    return (
        finding
        if check in checks
        else replace(finding, evidence={**finding.evidence, "checks": [*checks, check]})
    )


def _with_places_of(known: Finding, again: Finding) -> Finding:
    """Another batch may reach more layers, and `accept` must name those too."""
    evidence = dict(known.evidence)
    for key in ("also_at", "attributes"):
        own = known.evidence.get(key, [])
        if more := [place for place in again.evidence.get(key, ()) if place not in (known.where, *own)]:
            evidence[key] = [*own, *more]
    return replace(known, evidence=evidence)


def all_skipped(names: Iterable[str], lack: Unsupported) -> Report:
    return report_of({name: Result.skipped(lack) for name in names})
