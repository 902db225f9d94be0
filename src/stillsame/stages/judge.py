"""Judges each stage that two sides have, and adds the results to the report on their networks."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from stillsame.comparison.result import Result
from stillsame.core.progress import announce
from stillsame.errors import StepFailed
from stillsame.report import CheckResult, Report
from stillsame.stages import chat, tokenizer
from stillsame.stages.effect import Network
from stillsame.stages.probes import Probes
from stillsame.stages.source import Source
from stillsame.stages.trial import Trial

_JUDGES: dict[str, Callable[[Trial, Probes, Network | None], Result]] = {
    "tokenizer": tokenizer.judge,
    "chat-template": chat.judge,
}
_BEFORE_THE_NETWORK = ("tokenizer", "chat-template", "preprocessing")


def judge_stages(
    a: Source,
    b: Source,
    probes: Probes | None = None,
    *,
    checks: Collection[str] | None = None,
    names: tuple[str, str] = ("a", "b"),
    network: Network | None = None,
) -> dict[str, Result]:
    """By check. A stage that neither side has is left out, unless `checks` names it.

    `network` is that of either side, and measures the effect on the final answer.
    """
    results = {}
    for stage, judge in _JUDGES.items():
        if checks is None or stage in checks:
            result = judged(stage, (a, b), names, lambda t, j=judge: j(t, probes or Probes(), network))  # type: ignore[misc]
            if checks is not None or not result.nothing_to_check:
                results[stage] = result if checks is None else result.as_requested()
    return results


def judged(
    stage: str, sources: tuple[Source, Source], names: tuple[str, str], judge: Callable[[Trial], Result]
) -> Result:
    announce(f"comparing the {stage} stage")
    try:
        a, b = (source.describe(stage) for source in sources)
        if a is None and b is None:
            return Result.does_not_apply("neither side has this stage")
        if a is None or b is None:
            return Result("skipped", f"only {names[a is None]} shows this stage")
        for name, description in zip(names, (a, b), strict=True):
            if description.problem is not None:
                return Result("inconclusive", f"that of {name} could not be run ({description.problem})")
        return judge(Trial(stage, sources, (a, b), names))
    except StepFailed as failure:
        return Result("inconclusive", str(failure))


def with_stages(report: Report, results: dict[str, Result]) -> Report:
    """In the order in which things run, so that the first finding is the earliest cause."""
    before = {name: result for name, result in results.items() if name in _BEFORE_THE_NETWORK}
    after = {name: result for name, result in results.items() if name not in before}
    first, last = ([CheckResult(n, r.status, r.reason) for n, r in part.items()] for part in (before, after))
    earlier, later = ([f for r in part.values() for f in r.findings] for part in (before, after))
    return replace(
        report,
        checks=[*first, *report.checks, *last],
        findings=[*earlier, *report.findings, *later],
        notes=list(dict.fromkeys([*report.notes, *(note for r in results.values() for note in r.notes)])),
    )
