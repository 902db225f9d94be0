"""Reloads a target in a new process, which shares no global, cache or hash seed with this one."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from stillsame.backends import subject_for
from stillsame.backends.protocol import Subject
from stillsame.backends.remote import in_new_process
from stillsame.targets.load import load_target
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Trust


def reloaded(
    spec: TargetSpec, trust: Trust, device: str | None, checkpoint: Path, modes: dict[str, bool]
) -> AbstractContextManager[Subject]:
    return in_new_process(partial(_load, spec, trust, device, checkpoint, modes))


def _load(
    spec: TargetSpec, trust: Trust, device: str | None, checkpoint: Path, modes: dict[str, bool]
) -> Subject:
    target = load_target(spec, trust, device)
    fresh, _ = subject_for(target.model, "model", target.reset).fresh(target.fresh)
    return fresh.load("torch", checkpoint, modes).subject
