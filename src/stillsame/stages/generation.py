"""The `generation-config` check: does `generate()` stop and sample alike when it is told nothing?"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from stillsame.comparison.result import Result
from stillsame.report import Finding
from stillsame.stages.effect import Network
from stillsame.stages.probes import Probes
from stillsame.stages.source import Answer, Question, Settings
from stillsame.stages.trial import Cause, Trial
from stillsame.wording import listing

# They change how fast text comes, or what comes with it.
_NOT_THE_TEXT = ("use_cache", "cache_", "output_", "return_", "compile_", "disable_compile", "low_memory")
_ASSISTED = ("assistant", "prompt_lookup", "target_lookbehind", "max_matching_ngram")
_SAMPLING = ("temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
_BEAMS = ("length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty")
_SETS = ("eos_token_id", "suppress_tokens", "begin_suppress_tokens")
_MOST_END_TOKENS = 4


def judge(trial: Trial, probes: Probes, network: Network | None) -> Result:
    stated = trial.changed_settings
    samples, beams = (
        any(side.get(name, 2) not in (None, False, 0, off) for side in trial.settings)
        for name, off in (("do_sample", None), ("num_beams", 1))
    )
    idle: tuple[str, ...] = (() if samples else _SAMPLING) + (() if beams else _BEAMS)
    # With no pad token, finished rows are filled with the end token.
    pads = [(side.get("pad_token_id"), side.get("eos_token_id")) for side in trial.settings]
    if all(pad is None or pad in (ends if isinstance(ends, list) else [ends]) for pad, ends in pads):
        idle += ("pad_token_id",)
    a, b = (replace(side, settings=_in_effect(side.settings, idle)) for side in trial.descriptions)
    trial = replace(trial, descriptions=(a, b))
    changed = trial.changed_settings
    if not changed:
        if not a.settings.keys() & b.settings.keys():
            return Result("skipped", "there is no setting that both sides show")
        unused = [name for name in stated if name in idle]
        return Result("identical", f"in effect; they differ in {listing(unused)}, unused" if unused else None)
    causes = [cause for cause in trial.causes(_questions(trial, network)) if cause.setting is not None]
    findings = [_proven(trial, cause) for cause in causes]
    if rest := [name for name in changed if name not in {cause.setting for cause in causes}]:
        finding = trial.finding(Cause(None, []), _meaning(trial, rest[0]), {}, suspects=rest)
        del finding.evidence["proof"]  # the settings are the behaviour, whether or not a short text shows it
        findings.append(finding)
    return Result("differs", findings=findings)


def _in_effect(settings: Settings, idle: tuple[str, ...]) -> dict[str, Any]:
    found = {}
    for name, value in settings.items():
        if name in idle or name.startswith(_NOT_THE_TEXT) or any(word in name for word in _ASSISTED):
            continue
        if name in _SETS and isinstance(value, int | list):
            value = sorted(set([value] if isinstance(value, int) else value))
        # Unset, empty and off are one, but a token may have the id 0, and top_k=None means the default.
        off = (not value and not name.endswith("_id")) or value == []
        found[name] = (0 if name == "top_k" else False if isinstance(value, bool) else None) if off else value
        if found[name] is False and name != "do_sample":
            found[name] = None
    return found


def _lone_end_tokens(trial: Trial) -> list[list[int]]:
    a, b = (side.get("eos_token_id") or [] for side in trial.settings)
    return [[token for token in ours if token not in theirs] for ours, theirs in ((a, b), (b, a))]


def _questions(trial: Trial, network: Network | None) -> list[Question]:
    prompt = None if network is None else network.prompt()
    if not prompt or not all(source.editable for source in trial.sources):
        return []
    ends = [token for tokens in _lone_end_tokens(trial) for token in tokens][:_MOST_END_TOKENS]
    free = [None] if trial.changed_settings != ["eos_token_id"] else []
    return [Question.of("generate", token, data=dict(prompt)) for token in (*ends, *free)]


def _meaning(trial: Trial, setting: str) -> str:
    if setting != "eos_token_id":
        return "generate() behaves differently unless it is told what to do"
    (a, b), (ours, theirs) = trial.names, _lone_end_tokens(trial)
    runs_on = [
        f"{name} runs on past {listing(tokens)}" for name, tokens in ((b, ours), (a, theirs)) if tokens
    ]
    return ", and ".join(runs_on)


def _proven(trial: Trial, cause: Cause) -> Finding:
    first = cause.differences[0]
    (forced,) = first.question.arguments
    given = "one prompt and one seed" if forced is None else f"a model that picks token {forced} each time"
    example = [[name, _text(x)] for name, x in zip(trial.names, (first.a, first.b), strict=True)]
    return trial.finding(
        cause, _meaning(trial, str(cause.setting)), {"example": [["given", given], *example]}
    )


def _text(answer: Answer) -> str:
    if "error" in answer:
        return f"raises {answer['error']}"
    return f"generates {answer['ids'] if answer['tokens'] is None else repr(answer['tokens'])}"
