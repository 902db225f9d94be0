"""Reloads a target in a new process, which shares no global, cache or hash seed with this one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from stillsame.backends.registry import runner_for
from stillsame.backends.remote.same_environment import in_new_process
from stillsame.cli.targets.load import load_target
from stillsame.cli.targets.spec import TargetSpec
from stillsame.cli.targets.target import Target, Trust
from stillsame.core.capabilities import Saveable, needs
from stillsame.core.runner import Inputs, Runner


def reloaded(
    target: Target,
    trust: Trust,
    device: str | None,
    python: Path | None,
    checkpoint: Path,
    modes: dict[str, bool],
) -> AbstractContextManager[Runner]:
    if python is not None:
        return _in_new_worker(target, load_target(target.spec, trust, device, python), checkpoint, modes)
    return in_new_process(partial(_load, target.spec, trust, device, checkpoint, modes))


@contextmanager
def _in_new_worker(
    first: Target, again: Target, checkpoint: Path, modes: dict[str, bool]
) -> Iterator[Runner]:
    runner = again.model.runner
    try:
        runner.link.stand_for(Inputs.of(again.inputs), Inputs.of(first.inputs))
        yield _loaded_anew(runner, None, checkpoint, modes)
    finally:
        runner.link.process.close()


def _load(
    spec: TargetSpec, trust: Trust, device: str | None, checkpoint: Path, modes: dict[str, bool]
) -> Runner:
    target = load_target(spec, trust, device)
    return _loaded_anew(runner_for(target.model, "model", target.reset), target.fresh, checkpoint, modes)


def _loaded_anew(
    runner: Runner, build: Callable[[], object] | None, checkpoint: Path, modes: dict[str, bool]
) -> Runner:
    fresh, _ = needs(runner, Saveable).fresh(build)
    return needs(fresh, Saveable).load("torch", checkpoint, modes).runner
