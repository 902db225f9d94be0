"""The stages of a model that is loaded, here or in another interpreter."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from stillsame.stages.source import Answer, Description, Question, Settings, Source


class LiveSource(Source):
    """`call(method, *arguments)` reaches a `portable.stages.model.ModelStages`."""

    editable = True

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call
        self._descriptions: dict[str, Description | None] = {}

    def describe(self, stage: str) -> Description | None:
        if stage not in self._descriptions:
            described = json.loads(self._call("describe", stage))
            self._descriptions[stage] = described and Description(**described)
        return self._descriptions[stage]

    def ask(
        self, stage: str, questions: Sequence[Question], settings: Settings | None = None
    ) -> list[Answer | None]:
        asked = [[question.key, question.data] for question in questions]
        return list(self._call("ask", stage, asked, json.dumps(settings) if settings else None))
