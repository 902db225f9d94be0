"""Judges each stage that two sides have, and adds the results to the report on their networks."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from stillsame.comparison.result import Result
from stillsame.core.progress import announce
from stillsame.errors import StepFailed
from stillsame.report import CheckResult, Report
from stillsame.stages import CHECKS, chat, config, generation, postprocessing, preprocessing, tokenizer
from stillsame.stages.effect import Network
from stillsame.stages.probes import Probes
from stillsame.stages.source import Source
from stillsame.stages.trial import Trial

_JUDGES: dict[str, Callable[..., Result]] = {
    "tokenizer": tokenizer.judge,
    "chat-template": chat.judge,
    "preprocessing": preprocessing.judge,
    "postprocessing": postprocessing.judge,
    "generation-config": generation.judge,
}
BEFORE_THE_NETWORK = CHECKS[:3]


def judge_stages(
    a: Source,
    b: Source,
    probes: Probes | None = None,
    *,
    checks: Collection[str] | None = None,
    names: tuple[str, str] = ("a", "b"),
    network: Network | None = None,
) -> dict[str, Result]:
    """By check, all but `config`. A stage that neither side has is left out, unless `checks` names it.

    `network` is that of either side, and measures the effect on the final answer.
    """
    results: dict[str, Result] = {}
    for stage, judge in _JUDGES.items():
        results |= _judged(
            stage, (a, b), names, checks, partial(judge, probes=probes or Probes(), network=network)
        )
    return results


def with_config(
    networks: Report,
    a: Source,
    b: Source,
    *,
    checks: Collection[str] | None = None,
    names: tuple[str, str] = ("a", "b"),
    reached: int | None = None,
    experiments: config.Experiments | None = None,
) -> tuple[Report, dict[str, Result]]:
    """`config` is judged after the networks. `reached` is the longest sequence that both ran on."""
    judge = partial(config.judge, networks=networks, reached=reached, experiments=experiments)
    results = _judged("config", (a, b), names, checks, judge)
    if joined := [f for result in results.values() for f in result.findings if f.check != "config"]:
        networks = replace(networks, findings=[*joined, *networks.findings[1:]])
    return networks, results


def _judged(
    stage: str,
    sources: tuple[Source, Source],
    names: tuple[str, str],
    checks: Collection[str] | None,
    judge: Callable[[Trial], Result],
) -> dict[str, Result]:
    if checks is not None and stage not in checks:
        return {}
    announce(f"comparing the {stage} stage")
    try:
        a, b = (source.describe(stage) for source in sources)
        if a is None and b is None:
            result = Result.does_not_apply("neither side has this stage")
        elif a is None or b is None:
            result = Result("skipped", f"only {names[a is None]} shows this stage")
        elif a.problem or b.problem:
            which = "both sides" if a.problem and b.problem else names[not a.problem]
            result = Result("inconclusive", f"it could not be loaded for {which} ({a.problem or b.problem})")
        else:
            return _listed(stage, judge(Trial(stage, sources, (a, b), names)), checks)
    except StepFailed as failure:
        result = Result("inconclusive", str(failure))
    return _listed(stage, result if checks is None else result.as_requested(), checks)


def _listed(stage: str, result: Result, checks: Collection[str] | None) -> dict[str, Result]:
    return {} if checks is None and result.nothing_to_check else {stage: result}


def with_stages(report: Report, results: dict[str, Result]) -> Report:
    """In the order in which things run, so that the first finding is the earliest cause."""
    before = {name: result for name, result in results.items() if name in BEFORE_THE_NETWORK}
    after = {name: result for name, result in results.items() if name not in before}
    first, last = ([CheckResult(n, r.status, r.reason) for n, r in part.items()] for part in (before, after))
    earlier, later = ([f for r in part.values() for f in r.findings] for part in (before, after))
    notes = [*report.notes, *(note for result in results.values() for note in result.notes)]
    if earlier and report.data:
        notes.append(
            "Both networks were given the same tensors, so the totals over the examples leave out the "
            f"change in the {earlier[0].check} stage."
        )
    return replace(
        report,
        checks=[*first, *report.checks, *last],
        findings=[*earlier, *report.findings, *(f for f in later if f not in report.findings)],
        notes=list(dict.fromkeys(notes)),
    )
