"""The `preprocessing` check: do both sides make the same tensors of a picture or a clip?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from stillsame.comparison.result import Result
from stillsame.report import Finding
from stillsame.stages import arrays
from stillsame.stages.effect import Network, effect
from stillsame.stages.probes import CLIPS, IMAGES, Probes
from stillsame.stages.source import Question, Source
from stillsame.stages.trial import Cause, Trial
from stillsame.wording import count

TAKES = Question.of("takes")
# A processor's file names a filter by Pillow's number.
_FILTERS = {"0": "nearest", "1": "Lanczos", "2": "bilinear", "3": "bicubic", "4": "box", "5": "Hamming"}


def questions(probes: Probes, sources: Sequence[Source]) -> list[Question]:
    takes = {kind for source in sources for kind in source.ask("preprocessing", [TAKES])[0] or ()}
    asked = []
    if "images" in takes:
        asked += [Question.of("picture", *size) for size in IMAGES]
        asked += [question for question in own(probes) if question.kind == "image"]
    if "audio" in takes:
        asked += [*(Question.of("clip", *size) for size in CLIPS), Question.of("batch", 1.0, 0.4)]
        asked += [question for question in own(probes) if question.kind == "recording"]
    return asked


def own(probes: Probes) -> list[Question]:
    images = (_own("image", name, pixels) for name, pixels in probes.images.items())
    return [*images, *(_own("recording", name, samples) for name, (samples, _) in probes.audio.items())]


def _own(kind: str, name: str, data: Any) -> Question:
    # The hash tells two traces whether one name meant one file.
    return Question.of(kind, name, xxhash.xxh64_hexdigest(np.ascontiguousarray(data).tobytes()), data=data)


def judge(trial: Trial, probes: Probes, network: Network | None) -> Result:
    trial = replace(trial, agree=arrays.within_rounding)
    asked = [q for q in trial.with_recorded(questions(probes, trial.sources)) if q != TAKES]
    compared = trial.compared(asked)
    findings = [_finding(trial, cause, len(compared), network) for cause in trial.causes(asked)]
    result = trial.result(findings, count(len(compared), "input") if compared else None)
    rounds = result.status == "identical" and any(pair.a != pair.b for pair in compared)
    return replace(result, status="rounding") if rounds else result


def _finding(trial: Trial, cause: Cause, total: int, network: Network | None) -> Finding:
    first = cause.differences[0]
    lines, size = arrays.shown(first.a, first.b, trial.names)
    what = "picture" if first.question.kind in ("picture", "image") else "clip"
    evidence = {"example": [["input", _in_words(first.question)], *lines], **size}
    message = f"the network is given different values for {len(cause.differences)} of {count(total, what)}"
    if cause.setting == "resample":
        a, b = (_FILTERS.get(str(side.get("resample"))) for side in trial.settings)
        message = f"resized with the {b} filter and not the {a} one, {message}" if a and b else message
    return trial.finding(cause, message, {**evidence, **effect(network, _tensors(trial, cause))})


def _tensors(trial: Trial, cause: Cause) -> Iterator[tuple[Any, Any]]:
    # The user's own say most about the user's answers.
    for question in sorted((d.question for d in cause.differences), key=lambda q: q.data is None):
        whole = Question.of("tensors", question.kind, *question.arguments, data=question.data)
        (a,), (b,) = (trial.answers(side, [whole], cause.others) for side in (0, 1))
        if a and b and "error" not in a and "error" not in b and question.kind != "batch":
            yield a, b


def _in_words(question: Question) -> str:
    first, second, *rest = question.arguments
    if question.kind == "picture":
        return f"a picture {second} wide and {first} high, in mode {rest[0]}"
    if question.kind == "clip":
        return f"a clip of {first:g} seconds" + (f" at {second:,} Hz" if second else "")
    return "two clips of unequal length in one batch" if question.kind == "batch" else str(first)
