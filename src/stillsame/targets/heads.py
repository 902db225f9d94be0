"""Keeps the task head of a checkpoint whose config names none, as those of timm do not."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from stillsame.errors import UsageError, raise_if_out_of_resources
from stillsame.report import Finding
from stillsame.wording import listing


class Loaded(NamedTuple):
    model: Any
    loading: dict[str, Any]
    """What transformers says of the checkpoint's keys."""


def dropped_head(loaded: Loaded) -> list[str]:
    """The saved weights of layers that a model with no head has no place for."""
    model = loaded.model
    if type(model).__name__ not in _class_names(model.config, "MODEL_MAPPING_NAMES"):
        return []  # it has the head that the config asks for

    def layer(key: str) -> str:
        """With fewer blocks asked for, the later ones are unused too, but they are no head."""
        return re.sub(r"\d+", "", key.removeprefix(f"{model.base_model_prefix}.").rpartition(".")[0])

    known = {layer(f"{path}.") for path, module in model.named_modules() if _has_weights(module)}
    unused = sorted(loaded.loading["unexpected_keys"])
    return [key for key in unused if key.endswith(".weight") and layer(key) not in known]


def with_head(config: Any, load: Callable[[Any], Loaded]) -> Loaded | None:
    """As the first class for this config that the checkpoint fits exactly."""
    import transformers

    for name in _head_names(config):
        try:
            loaded = load(getattr(transformers, name))
        except UsageError as error:  # the config does not suit this head
            raise_if_out_of_resources(error.__cause__ or error)
            continue
        if not any(loaded.loading[f"{problem}_keys"] for problem in ("missing", "unexpected", "mismatched")):
            return loaded
    return None


def head_findings(label: str, loaded: Loaded) -> list[Finding]:
    if not (keys := dropped_head(loaded)):
        return []
    finding = Finding(
        check="state-dict",
        kind="unexpected-keys",
        where=keys[0],
        message=f"{type(loaded.model).__name__} has no place for {listing(keys, limit=3)}, so the head "
        "that the checkpoint holds would not be compared",
        evidence={"when": f"when loading {label}", **({"also_at": keys[1:]} if keys[1:] else {})},
        fix="Name the class under architectures in config.json, or load the model in a function of your own.",
    )
    return [finding]


def _has_weights(module: Any) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def _head_names(config: Any) -> list[str]:
    return _class_names(config, r"MODEL_FOR_\w+_MAPPING_NAMES")


def _class_names(config: Any, tables: str) -> list[str]:
    from transformers.models.auto import modeling_auto

    found = (
        table.get(config.model_type, ())
        for name, table in vars(modeling_auto).items()
        if re.fullmatch(tables, name)
    )
    return list(
        dict.fromkeys(name for names in found for name in ([names] if isinstance(names, str) else names))
    )
