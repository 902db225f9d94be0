"""A loaded target, and what the user allows while loading it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stillsame.report import Finding
from stillsame.targets.spec import TargetSpec


@dataclass(frozen=True)
class Trust:
    pickle: bool = False
    remote_code: bool = False


@dataclass(frozen=True)
class Repository:
    """Where a transformers model's config, weights and tokenizer are, with the options that find them."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Target:
    spec: TargetSpec
    model: Any
    inputs: Any = None
    fresh: Callable[[], Any] | None = None
    reset: Callable[[Any], Any] | None = None
    save: Callable[..., Any] | None = None
    load: Callable[..., Any] | None = None
    generate: Callable[[list[int]], Any] | None = None
    prompt: Any = None
    settings: Mapping[str, Any] | None = None
    repository: Repository | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    loaded: dict[str, bool] = field(default_factory=dict)
    """By parameter: whether the checkpoint gave it values. Empty if the user's code did the loading."""
