"""Keeps a side's answers to the questions that a later `diff` will ask."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from stillsame.core.progress import announce
from stillsame.errors import StepFailed
from stillsame.stages import CHECKS, chat, config, postprocessing, preprocessing, tokenizer
from stillsame.stages.probes import Probes
from stillsame.stages.source import Answer, Description, Question, Record, Source, brief


def record_stages(source: Source, probes: Probes, earlier: Source | None = None) -> Record:
    """It answers the texts and chats of an `earlier` record too."""
    descriptions: dict[str, Description] = {}
    answers: dict[str, dict[str, Answer]] = {}
    for stage in CHECKS:
        announce(f"recording the {stage} stage")
        if (described := source.describe(stage)) is None:
            continue
        try:
            asked = [] if described.problem else _questions(stage, source, described, probes)
            if asked and earlier is not None and stage in ("tokenizer", "chat-template"):
                asked = list(dict.fromkeys([*asked, *earlier.recorded(stage)]))
            given = source.ask(stage, asked) if asked else []
        except StepFailed as failure:
            descriptions[stage] = Description(problem=str(failure))
            continue
        descriptions[stage] = replace(
            described, settings={k: brief(v) for k, v in described.settings.items()}
        )
        answers[stage] = {q.key: answer for q, answer in zip(asked, given, strict=True) if answer is not None}
    return Record(descriptions, answers)


def _questions(stage: str, source: Source, described: Description, probes: Probes) -> Sequence[Question]:
    if stage == "tokenizer":
        return [*tokenizer.questions(probes, [described.settings]), *tokenizer.blocks(source)]
    if stage == "chat-template":
        return list(chat.questions(probes, [source]))
    if stage == "preprocessing":
        return [preprocessing.TAKES, *preprocessing.questions(probes, [source])]
    if stage == "postprocessing":
        return postprocessing.questions([source])
    return [config.DEFAULT_DTYPE] if stage == "config" else []
