"""The sentences of a report, which every view shares."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from stillsame.report.model import Finding, Report
from stillsame.wording import count, listing, scientific


class Heading(NamedTuple):
    word: str
    before: str
    place: str
    after: str


def gist(report: Report) -> str:
    """What follows the verdict, where no finding leads."""
    statuses = [check.status for check in report.checks]
    if report.verdict == "inconclusive":
        undecided = [check.name for check in report.checks if check.status == "inconclusive"]
        return f": could not decide {listing(undecided)}" if undecided else ": nothing was compared"
    if report.findings:
        return f": apart from {count(len(report.findings), 'accepted finding')}"
    return ": rounding alone" if "rounding" in statuses else ": identical results"


def resolution(report: Report) -> str | None:
    """What a `same` could have missed, by its least sensitive check."""
    known = {check.name: check.resolution for check in report.checks if check.resolution is not None}
    if report.verdict != "same" or not known:
        return None
    most = max(known.values())
    coarsest = [name for name, own in known.items() if own > most / 2]
    where = f" in {listing(coarsest, 3)}" if len(coarsest) < len(known) else ""
    return f"A relative change of less than {scientific(most)} could have gone unseen{where}."


def heading(finding: Finding, *, first: bool) -> Heading:
    word = "ACCEPTED" if finding.accepted else "DIFFERS" if first else "ALSO"
    evidence = finding.evidence
    context = f" {evidence['when']}" if "when" in evidence else ""
    if finding.where is None:
        place = f"in {finding.source}" if finding.source else "the place is unknown"
        return Heading(word, f"{context}: {place}", "", "")
    about = ", ".join(part for part in (evidence.get("layer_type"), finding.source) if part)
    equal = evidence.get("input") == "equal" and finding.where
    return Heading(
        word,
        f"{context}: {'first ' if first and 'input' in evidence else ''}at ",
        finding.where or "the top level of the model",
        (f" ({about})" if about else "")
        + (f", whose {evidence.get('given', 'input')} was equal" if equal else ""),
    )


def details(finding: Finding) -> Iterator[tuple[str, str]]:
    evidence = finding.evidence
    yield "cause", f"{finding.message} [{finding.kind}]"
    if "also_at" in evidence:
        yield "also at", listing(evidence["also_at"], limit=3)
    yield from ((label, text) for label, text in evidence.get("example", ()))
    if "config" in evidence:
        yield "config", evidence["config"]
    if size := "; ".join(sizes(_measured(evidence))):
        yield "size", size
    if predictions := evidence.get("predictions"):
        yield (
            "effect",
            f"{predictions['changed']} of {count(predictions['total'], 'top-1 prediction')} changed; "
            f"mean KL divergence {scientific(predictions['kl'])}",
        )
    if cosine := evidence.get("cosine"):
        yield (
            "effect",
            f"mean cosine similarity {cosine['mean']:.5f} over {count(cosine['total'], 'vector')}; "
            f"lowest {cosine['lowest']:.5f}",
        )
    if "effect" in evidence:
        yield "effect", evidence["effect"]
    for number, frame in enumerate(evidence.get("traceback", [])):
        yield "" if number else "raised in", frame
    if "proof" in evidence:
        yield "evidence", f"{'confirmed' if finding.confirmed else 'not confirmed'}: {evidence['proof']}"
    yield "fix", finding.fix


def sizes(evidence: dict[str, Any]) -> Iterator[str]:
    if "gap" in evidence:
        size = f"relative gap {scientific(evidence['gap'])} in {evidence['output']}"
        if "rounding" in evidence:
            size += f", where rounding alone gives {scientific(evidence['rounding'])}"
        if "residual" in evidence:
            size += f" ({scientific(evidence['residual'])} with both sides' weights rounded the same way)"
        if "noise" in evidence:
            size += f", where {evidence['precision']} arithmetic gives {scientific(evidence['noise'])}"
        yield size
    if "float64_gap" in evidence:
        yield f"{scientific(evidence['float64_gap']) if evidence['float64_gap'] else 'no gap'} in float64"
    if "layer_gap" in evidence:
        yield f"{scientific(evidence['layer_gap'])} at this layer"


def _measured(evidence: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in evidence.items()
        if value is not None and (not isinstance(value, float) or math.isfinite(value))
    }
