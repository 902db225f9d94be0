"""The `config` check: which of the settings that differ matter, and which have no effect on these inputs?"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stillsame.comparison.result import Result, also_found_by
from stillsame.errors import StepFailed
from stillsame.report import Finding, Report
from stillsame.stages.ignored import with_ignored_setting
from stillsame.stages.source import Question, Settings, brief
from stillsame.stages.trial import Trial
from stillsame.wording import count, listing

DEFAULT_DTYPE = Question.of("dtype")
_MOST_TRIED_SINGLY = 12


@dataclass(frozen=True)
class Outcome:
    """Of one side, built again with some settings of the other."""

    changes: bool
    agrees: bool


@dataclass(frozen=True)
class Experiments:
    """Each field raises `StepFailed` if the model cannot be built with those settings."""

    with_settings: Callable[[int, Settings], Outcome]
    effect_of_dtypes: Callable[[str, str], dict[str, Any]]

    def tried(self, side: int, settings: Settings) -> Outcome | None:
        try:
            return self.with_settings(side, settings)
        except StepFailed:
            return None

    def agrees_with(self, side: int, settings: Settings) -> bool:
        return (outcome := self.tried(side, settings)) is not None and outcome.agrees


@dataclass(frozen=True)
class _Sorted:
    """What came of giving `side` the settings of the other. Those in neither list could not be tried."""

    side: int
    matter: list[str] = field(default_factory=list)
    idle: list[str] = field(default_factory=list)
    whole: bool = False
    """Those that matter explain the whole difference."""


def judge(trial: Trial, networks: Report, reached: int | None, experiments: Experiments | None) -> Result:
    """One cause is one finding: the settings that matter join the first of `networks`, and keep its kind."""
    default = _default_dtype(trial, networks, experiments)
    result = _settings(trial, networks, reached, experiments)
    if not result.findings and (ignored := _ignored(trial, networks, experiments)):
        result = Result("differs", result.reason, [ignored])
    if default is None:
        return result
    notes = [f"Config: {result.reason}."] if result.reason else []
    return Result("differs", None, [*result.findings, default], notes)


def _settings(trial: Trial, networks: Report, reached: int | None, experiments: Experiments | None) -> Result:
    trial, paths = _with_moved_settings(trial)
    changed = trial.changed_settings
    if "model_type" in changed:
        return Result.does_not_apply(f"the architectures differ: {trial.values('model_type')}")
    if not changed:
        return Result("identical")
    inputs = "these inputs" if reached is None else f"these inputs, of up to {count(reached, 'token')}"
    if networks.verdict == "same" and not networks.findings:
        return Result("skipped", f"no effect on {inputs}: {_listed(trial, changed)}")

    def borrowed(side: int, names: Sequence[str]) -> Settings:
        return {paths[side].get(name, name): trial.settings[1 - side].get(name) for name in names}

    def tried(side: int, names: Sequence[str]) -> Outcome | None:
        return experiments.tried(side, borrowed(side, names)) if experiments and networks.findings else None

    in_b = _sorted_out(1, changed, tried)
    # The code of `a` may read a setting that the code of `b` ignores.
    in_a = _sorted_out(0, in_b.idle, tried) if in_b.idle and not in_b.whole else _Sorted(0, idle=in_b.idle)
    groups = {
        "changes the outputs": [*in_b.matter, *in_a.matter],
        f"no effect on {inputs}": in_a.idle,
        f"no effect in {trial.names[1]}": [n for n in in_b.idle if n not in (*in_a.matter, *in_a.idle)],
        "not tried": [name for name in changed if name not in (*in_b.matter, *in_b.idle)],
    }
    reason = "; ".join(f"{words}: {_listed(trial, names)}" for words, names in groups.items() if names)
    best = in_b if in_b.matter and not in_a.whole else in_a
    if not best.matter:
        first = networks.findings[:1] if experiments is None else []
        return Result("skipped", reason, [_suspected(f, trial, changed) for f in first if not f.confirmed])
    finding = _joined(networks.findings[0], trial, best, borrowed(best.side, best.matter))
    return Result("differs", reason if len(best.matter) < len(changed) else None, [finding])


def _ignored(trial: Trial, networks: Report, experiments: Experiments | None) -> Finding | None:
    if experiments is None or not networks.findings or "model_type" in trial.changed_settings:
        return None
    return with_ignored_setting(networks.findings[0], trial, experiments.agrees_with)


def _with_moved_settings(trial: Trial) -> tuple[Trial, tuple[dict[str, str], dict[str, str]]]:
    """A release may keep a setting in another group, as rope_theta went into rope_parameters.

    Both sides then get it under one name. The mappings lead back to each side's own path.
    """
    paths: tuple[dict[str, str], dict[str, str]] = ({}, {})
    settings = [dict(side) for side in trial.settings]
    for side in () if trial.one_library else (1, 0):
        own, other = trial.settings[side], trial.settings[1 - side]
        for path in (p for p in other if p not in own and p not in paths[1 - side].values()):
            alike = [p for p in own if p.rpartition(".")[2] == path.rpartition(".")[2]]
            if len(alike) == 1 and _one_group_apart(path, alike[0]):
                settings[side][path], paths[side][path] = own[alike[0]], alike[0]
    a, b = (replace(d, settings=s) for d, s in zip(trial.descriptions, settings, strict=True))
    return replace(trial, descriptions=(a, b)), paths


def _one_group_apart(one: str, other: str) -> bool:
    """The config of a part, such as vision_config, is no group: its hidden_size is a setting of its own."""
    apart = set(one.split(".")) ^ set(other.split("."))
    return len(apart) <= 2 and not any(name.endswith("config") for name in apart)


def _joined(first: Finding, trial: Trial, found: _Sorted, settings: Settings) -> Finding:
    edited, other = trial.names[found.side], trial.names[1 - found.side]
    proof = f"once {edited} has the {listing(found.matter)} of {other}, " + (
        "they agree" if found.whole else "its outputs change, but still differ"
    )
    evidence = {
        **also_found_by(first, "config").evidence,
        "settings": {name: [brief(side.get(name)) for side in trial.settings] for name in found.matter},
        "config": f"{_listed(trial, found.matter)}; {proof}",
    }
    if not found.whole:
        return replace(first, evidence=evidence)
    if not first.confirmed:
        evidence["proof"] = proof
    changes = (f"{path} to {json.dumps(brief(value))}" for path, value in settings.items())
    fix = trial.across_releases(f"Set {listing(changes, limit=8)} in the config of {edited}.")
    return replace(first, evidence=evidence, confirmed=True, fix=fix)


def _suspected(first: Finding, trial: Trial, names: Sequence[str]) -> Finding:
    """A trace cannot be built again, but a differing setting is the first thing to rule out."""
    fix = f"First make the configs agree in {_listed(trial, names)}."
    fix += f" If it still differs, {first.fix[0].lower()}{first.fix[1:]}" if first.fix else ""
    return replace(also_found_by(first, "config"), fix=fix)


def _listed(trial: Trial, names: Sequence[str]) -> str:
    return listing((trial.values(name, short=True) for name in names), limit=8)


def _sorted_out(
    side: int, names: list[str], tried: Callable[[int, Sequence[str]], Outcome | None]
) -> _Sorted:
    together = tried(side, names)
    if together is not None and not together.changes:
        return _Sorted(side, idle=names)
    if together is not None and together.agrees:
        needed = list(names)
        for name in names[:_MOST_TRIED_SINGLY] if len(names) > 1 else ():
            fewer = [other for other in needed if other != name]
            if fewer and (outcome := tried(side, fewer)) is not None and outcome.agrees:
                needed = fewer
        return _Sorted(side, needed, [name for name in names if name not in needed], whole=True)
    # A model that was changed after loading, as by an adapter, does not come back from its config.
    if (control := tried(side, ())) is None or control.changes:
        return _Sorted(side)
    singly = {name: tried(side, [name]) for name in names[:_MOST_TRIED_SINGLY]}
    matter, idle = ([n for n, o in singly.items() if o and o.changes == wanted] for wanted in (True, False))
    return _Sorted(side, matter, idle)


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
