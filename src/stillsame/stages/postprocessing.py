"""The `postprocessing` check: do both sides pool, normalise, prompt and name their answers alike?"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stillsame.comparison.result import Result
from stillsame.report import Finding
from stillsame.stages import arrays
from stillsame.stages.effect import Network, effect_on_vectors
from stillsame.stages.probes import SENTENCE, Probes
from stillsame.stages.source import Question, Source
from stillsame.stages.trial import Cause, Difference, Trial
from stillsame.wording import count

_MESSAGES = {
    "pooling": "the pooling gives a different embedding for the same token vectors",
    "embeddings": "the same text gets a different embedding or score",
    "labels": "the same output gets a different name",
    "scores": "the same logits become different scores",
}
_MOST_TEXTS = 8


def questions(sources: Sequence[Source]) -> list[Question]:
    described = (source.describe("postprocessing") for source in sources)
    pools = any("normalize" in side.settings for side in described if side)
    return list(map(Question.of, ("pooling", "embeddings") if pools else ("labels", "scores")))


def judge(trial: Trial, probes: Probes, network: Network | None) -> Result:
    if len({"normalize" in side for side in trial.settings}) > 1:
        return Result("skipped", "one side pools, and the other names labels")
    trial = replace(trial, agree=arrays.within_rounding)
    asked = questions(trial.sources)
    findings = [_finding(trial, cause, probes) for cause in trial.causes(asked)]
    return trial.result(findings, "what they return" if trial.compared(asked) else None)


def _finding(trial: Trial, cause: Cause, probes: Probes) -> Finding:
    first = cause.differences[0]
    kind = first.question.kind
    evidence: dict[str, Any] = {}
    if kind == "labels" and "error" not in first.a and "error" not in first.b:
        evidence = _renamed(first, trial.names)
    elif kind != "pooling" and cause.setting is None:
        keys = [key for key in {**first.a, **first.b} if first.a.get(key) != first.b.get(key)]
        evidence["example"] = [
            [name, ", ".join(f"{key} {json.dumps(answer.get(key), ensure_ascii=False)}" for key in keys)]
            for name, answer in zip(trial.names, (first.a, first.b), strict=True)
        ]
    if kind in ("pooling", "embeddings"):
        evidence |= _effect(trial, cause, [*probes.texts[:_MOST_TEXTS]] or [SENTENCE, "Hello"])
    return trial.finding(cause, _MESSAGES[kind], evidence, otherwise=kind)


def _renamed(difference: Difference, names: tuple[str, str]) -> dict[str, Any]:
    a, b = difference.a["labels"], difference.b["labels"]
    changed = [number for number in {**a, **b} if a.get(number) != b.get(number)]
    return {
        "example": [
            [name, ", ".join(f"output {number} is {labels.get(number)!r}" for number in changed[:3])]
            for name, labels in zip(names, (a, b), strict=True)
        ],
        "effect": f"{len(changed):,} of {count(max(len(a), len(b)), 'label')} changed",
    }


def _effect(trial: Trial, cause: Cause, texts: list[str]) -> dict[str, Any]:
    """On the edited side's own network, with and without the other's setting."""
    if cause.setting is None or trial.edited is None:
        return {}
    question = [Question.of("embed", texts)]
    (own,) = trial.answers(trial.edited, question, cause.others)
    (put_in,) = trial.answers(trial.edited, question, (*cause.others, cause.setting))
    if not own or not put_in or "error" in own or "error" in put_in:
        return {}
    changed = [name for name in own if name in put_in and not np.array_equal(own[name], put_in[name])]
    return effect_on_vectors(put_in[changed[0]], own[changed[0]]) if changed else {}
