"""Reloads a target in a new process, which shares no global, cache or hash seed with this one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from stillsame.backends import subject_for
from stillsame.backends.protocol import Inputs, Subject
from stillsame.backends.remote import in_new_process
from stillsame.targets.load import load_target
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Target, Trust


def reloaded(
    target: Target,
    trust: Trust,
    device: str | None,
    python: Path | None,
    checkpoint: Path,
    modes: dict[str, bool],
) -> AbstractContextManager[Subject]:
    if python is not None:
        return _in_new_worker(target, load_target(target.spec, trust, device, python), checkpoint, modes)
    return in_new_process(partial(_load, target.spec, trust, device, checkpoint, modes))


@contextmanager
def _in_new_worker(
    first: Target, again: Target, checkpoint: Path, modes: dict[str, bool]
) -> Iterator[Subject]:
    subject = again.model.subject
    try:
        subject.link.stand_for(Inputs.of(again.inputs), Inputs.of(first.inputs))
        yield subject.fresh(None)[0].load("torch", checkpoint, modes).subject
    finally:
        subject.link.process.close()


def _load(
    spec: TargetSpec, trust: Trust, device: str | None, checkpoint: Path, modes: dict[str, bool]
) -> Subject:
    target = load_target(spec, trust, device)
    fresh, _ = subject_for(target.model, "model", target.reset).fresh(target.fresh)
    return fresh.load("torch", checkpoint, modes).subject
