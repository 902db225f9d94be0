"""A target's stages with the pre-tokenizer that its tokenizer.json states.

Some tokenizer classes of transformers 5 put their own in its place. The model was trained with the saved one,
and other engines use that, so they must not be blamed for the difference.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from stillsame.stages.probes import TEXTS
from stillsame.stages.source import Answer, Description, Question, Settings, Source
from stillsame.targets.pretrained import REPOSITORY_OPTIONS, import_transformers
from stillsame.targets.stages import stages_of
from stillsame.targets.target import Target


class SavedSplitting(Source):
    def __init__(self, target: Target) -> None:
        self._target, self._loaded = target, stages_of(target)
        self.editable = self._loaded.editable

    @cached_property
    def _saved(self) -> Settings:
        """Empty unless it splits some text otherwise than the loaded one."""
        described, repository = self._loaded.describe("tokenizer"), self._target.repository
        # Other kinds of tokenizer differ on purpose, by options such as `legacy`.
        if not described or not repository or "ByteLevel" not in str(described.settings.get("pre_tokenizer")):
            return {}
        options = {name: value for name, value in repository.options.items() if name in REPOSITORY_OPTIONS}
        try:  # loading the tokenizer has fetched it, if it is there
            file = import_transformers().utils.cached_file(
                repository.name, "tokenizer.json", **{**options, "local_files_only": True}
            )
        except OSError:
            return {}
        saved = {"pre_tokenizer": json.loads(Path(file).read_bytes()).get("pre_tokenizer")}
        if saved["pre_tokenizer"] in (None, described.settings["pre_tokenizer"]):
            return {}
        asked = [Question.of("split", text) for text in TEXTS]
        return (
            {}
            if self._loaded.ask("tokenizer", asked, saved) == self._loaded.ask("tokenizer", asked)
            else saved
        )

    def notes(self) -> list[str]:
        note = (
            f"transformers {import_transformers().__version__} loads {self._target.spec.label} with "
            "a different "
            "pre-tokenizer than its tokenizer.json states, and so splits some texts differently. "
            "The saved one was compared."
        )
        return [note] if self._saved else []

    def describe(self, stage: str) -> Description | None:
        described = self._loaded.describe(stage)
        if described is None or stage != "tokenizer":
            return described
        return replace(described, settings={**described.settings, **self._saved})

    def ask(
        self, stage: str, questions: Sequence[Question], settings: Settings | None = None
    ) -> list[Answer | None]:
        saved = self._saved if stage == "tokenizer" else {}
        return self._loaded.ask(stage, questions, {**saved, **(settings or {})})
