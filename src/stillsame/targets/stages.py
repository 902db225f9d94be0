"""A loaded target's own tokenizer, template, processors and settings, in its own environment."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from stillsame.backends.registry import RemoteModel
from stillsame.portable.stages.files import ModelFiles
from stillsame.portable.stages.model import ModelStages
from stillsame.portable.stages.stage import shallow_copy
from stillsame.stages.live import LiveSource
from stillsame.targets.target import Target


def stages_of(target: Target) -> LiveSource:
    return stages_of_all([target])[0]


def stages_of_all(targets: Iterable[Target]) -> list[LiveSource]:
    """Targets in this process that name the same files load them once."""
    files: dict[str, ModelFiles] = {}
    sources = []
    for target in targets:
        name, options = _location(target)
        loading = {
            "default_dtype": "dtype" not in target.spec.arguments,
            "by_user": target.spec.kind != "pretrained",
        }
        if isinstance(target.model, RemoteModel):
            sources.append(_remote(target, json.dumps([name, options]), loading))
            continue
        shared = files.setdefault(json.dumps([name, options]), ModelFiles(name, options))
        stages = ModelStages(target.model, shared, **loading)
        sources.append(LiveSource(stages.describe, stages.ask, stages.model_with))
    return sources


def _location(target: Target) -> tuple[str | None, dict[str, Any]]:
    if target.repository is None:
        return None, {}
    # The user's code loaded this model. What it did not fetch, it does not use.
    offline = {} if target.spec.kind == "pretrained" else {"local_files_only": True}
    return target.repository.name, {**target.repository.options, **offline}


def _remote(target: Target, files: str, loading: dict[str, bool]) -> LiveSource:
    proxy, activity = target.model, "running its stages"
    whole = target.spec.kind == "pretrained" and "library" not in target.spec.arguments
    session = proxy.runner.session(activity, "open_stages", files=files, whole=whole, **loading)

    def model_with(stage: str, settings: str) -> Any:
        other = shallow_copy(proxy)
        other.runner = proxy.runner.leading_to(
            proxy.runner.ask(
                activity, "with_settings", number=session.handle.number, stage=stage, settings=settings
            )
        )
        return other

    return LiveSource(
        lambda stage: json.loads(session.ask("describe_as_text", stage)),
        lambda *arguments: session.ask("ask", *arguments),
        model_with,
    )
