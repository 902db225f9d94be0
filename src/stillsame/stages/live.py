"""The stages of a model that is loaded, here or in another interpreter."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stillsame.stages.source import Answer, Description, Question, Settings, Source


@dataclass(frozen=True, eq=False)
class LiveSource(Source):
    """The functions reach the methods of a `portable.stages.model.ModelStages`."""

    describing: Callable[[str], dict[str, Any] | None]
    asking: Callable[[str, list[list[Any]], str | None], list[Answer | None]]
    building: Callable[[str, str], Any]
    _descriptions: dict[str, Description | None] = field(default_factory=dict)

    editable = True

    def describe(self, stage: str) -> Description | None:
        if stage not in self._descriptions:
            described = self.describing(stage)
            self._descriptions[stage] = None if described is None else Description(**described)
        return self._descriptions[stage]

    def ask(
        self, stage: str, questions: Sequence[Question], settings: Settings | None = None
    ) -> list[Answer | None]:
        asked = [[question.key, question.data] for question in questions]
        return self.asking(stage, asked, json.dumps(settings) if settings else None)

    def model_with(self, stage: str, settings: Settings) -> Any:
        """Another model around the same weights. Raises `StepFailed` if there can be none."""
        return self.building(stage, json.dumps(settings))
