"""The `config` check: which of the settings that differ matter, and which did no input reach?"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stillsame.comparison.result import Result
from stillsame.errors import StepFailed
from stillsame.report import Finding, Report
from stillsame.stages.source import Question, Settings, brief
from stillsame.stages.trial import Trial
from stillsame.wording import count, listing

DEFAULT_DTYPE = Question.of("dtype")
_MOST_TRIED_SINGLY = 12


@dataclass(frozen=True)
class Outcome:
    """Of `b`, built again with some settings of `a`."""

    changes_b: bool
    agrees_with_a: bool


@dataclass(frozen=True)
class Experiments:
    """Each raises `StepFailed` if the model cannot be built with those settings."""

    with_settings: Callable[[Settings], Outcome]
    effect_of_dtypes: Callable[[str, str], dict[str, Any]]


def judge(trial: Trial, networks: Report, reached: int | None, experiments: Experiments | None) -> Result:
    """One cause is one finding: the settings that matter join the first of `networks`, and keep its kind."""
    default = _default_dtype(trial, networks, experiments)
    result = _settings(trial, networks, reached, experiments)
    if default is None:
        return result
    notes = [f"Config: {result.reason}."] if result.reason else []
    return Result("differs", None, [*result.findings, default], notes)


def _settings(trial: Trial, networks: Report, reached: int | None, experiments: Experiments | None) -> Result:
    changed = trial.changed_settings
    if "model_type" in changed:
        return Result.does_not_apply(f"the architectures differ: {trial.values('model_type')}")
    if not changed:
        return Result("identical")
    inputs = "these inputs" if reached is None else f"these inputs, of up to {count(reached, 'token')}"
    if networks.verdict == "same" and not networks.findings:
        return Result("skipped", f"not reached by {inputs}: {_listed(trial, changed)}")
    matter, idle, whole = _sorted_out(trial, experiments) if networks.findings else ([], [], False)
    untried = [name for name in changed if name not in (*matter, *idle)]
    groups = (("changes the outputs", matter), (f"not reached by {inputs}", idle), ("not tried", untried))
    reason = "; ".join(f"{words}: {_listed(trial, names)}" for words, names in groups if names)
    if not matter:
        return Result("skipped", reason)
    a, b = trial.names
    proof = f"with the {listing(matter)} of {a}, " + (
        f"{b} agrees with it" if whole else f"the outputs of {b} change, but still differ"
    )
    values = {name: [brief(side.get(name)) for side in trial.settings] for name in matter}
    first = networks.findings[0]
    checks = [*first.evidence.get("checks", [first.check]), "config"]
    evidence = {"settings": values, "config": f"{_listed(trial, matter)}; {proof}", "checks": checks}
    finding = replace(first, evidence={**first.evidence, **evidence})
    return Result("differs", reason if idle or untried else None, [finding])


def _listed(trial: Trial, names: Sequence[str]) -> str:
    return listing((trial.values(name, short=True) for name in names), limit=8)


def _sorted_out(trial: Trial, experiments: Experiments | None) -> tuple[list[str], list[str], bool]:
    """Those that matter, those that do not, and whether the first explain the whole difference."""
    changed = trial.changed_settings

    def tried(names: Sequence[str]) -> Outcome | None:
        if experiments is None:
            return None
        try:
            return experiments.with_settings({n: trial.settings[0].get(n) for n in names})
        except StepFailed:
            return None

    together = tried(changed)
    if together is not None and not together.changes_b:
        return [], changed, False
    if together is not None and together.agrees_with_a:
        needed = list(changed)
        for name in changed[:_MOST_TRIED_SINGLY] if len(changed) > 1 else ():
            fewer = [other for other in needed if other != name]
            if fewer and (outcome := tried(fewer)) is not None and outcome.agrees_with_a:
                needed = fewer
        return needed, [name for name in changed if name not in needed], True
    # A model that was changed after loading, as by an adapter, does not come back from its config.
    if (control := tried(())) is None or control.changes_b:
        return [], [], False
    singly = {name: tried([name]) for name in changed[:_MOST_TRIED_SINGLY]}
    matter, idle = ([n for n, o in singly.items() if o and o.changes_b == wanted] for wanted in (True, False))
    return matter, idle, False


def _default_dtype(trial: Trial, networks: Report, experiments: Experiments | None) -> Finding | None:
    found = [] if trial.one_library else trial.differences([DEFAULT_DTYPE])
    if not found or found[0].a.get("saved") is None or found[0].a["saved"] != found[0].b.get("saved"):
        return None
    saved, ours, theirs = found[0].a["saved"], found[0].a["loaded"], found[0].b["loaded"]
    (a, b), (old, new) = trial.names, (side.library for side in trial.descriptions)
    if ours == theirs:
        return None
    in_use = found[0].a.get("in use") or found[0].b.get("in use")
    agree = not in_use and networks.verdict == "same" and not networks.findings
    evidence = {"a": ours, "b": theirs}
    if agree:
        evidence["proof"] = "loaded in float32 on both sides, the outputs agree"
    try:
        evidence |= experiments.effect_of_dtypes(ours, theirs) if experiments else {}
    except StepFailed as failure:
        evidence["effect"] = f"not measured, as {failure}"
    return Finding(
        check="config",
        kind="default-dtype",
        where="config.dtype",
        message=f"unless it is told a dtype, from_pretrained loads this {saved} checkpoint in {ours} in {a} "
        f"({old}), and in {theirs} in {b} ({new})",
        confirmed=agree,
        evidence=evidence,
        fix=f"Pass dtype=torch.{ours} to from_pretrained. If you do, add ,dtype={ours} to the targets.",
    )
