"""A loaded target's own tokenizer, template, processors and settings, in its own environment."""

from __future__ import annotations

import json

from stillsame.backends.registry import RemoteModel
from stillsame.portable.stages.model import ModelStages
from stillsame.stages.live import LiveSource
from stillsame.targets.target import Target


def stages_of(target: Target) -> LiveSource:
    repository = target.repository
    name, options = (None, {}) if repository is None else (repository.name, repository.options)
    if isinstance(target.model, RemoteModel):
        session = target.model.runner.session(
            "running its stages", "open_stages", name=name, options=json.dumps(options)
        )
        return LiveSource(session.ask)
    stages = ModelStages(target.model, name, options)
    return LiveSource(lambda method, *arguments: getattr(stages, method)(*arguments))
