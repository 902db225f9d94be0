"""Checks a target: loads it, chooses inputs, and adds what loading found to the report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stillsame.api.arguments import all_batches
from stillsame.api.check_model import run_battery, run_generation_alone
from stillsame.api.compare_targets import with_loading
from stillsame.api.generation import requested
from stillsame.backends.registry import runner_for
from stillsame.backends.remote.same_environment import in_new_process
from stillsame.checks.context import Options
from stillsame.core.capabilities import Saveable, needs
from stillsame.core.runner import Inputs, Runner
from stillsame.report import AcceptRules, Report
from stillsame.targets.inputs.choose import ChosenInputs, choose_inputs
from stillsame.targets.inputs.files import require_readable
from stillsame.targets.load import load_target
from stillsame.targets.pretrained import is_transformers_model
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Target, Trust


def check_target(
    spec: TargetSpec,
    options: Options,
    *,
    checks: str | Iterable[str] | None,
    inputs_file: Path | None,
    accept: AcceptRules,
    trust: Trust,
    device: str | None = None,
    python: Path | None = None,
    given: object = None,
    batches: Iterable[object] | None = None,
    reset: Callable[[Any], object] | None = None,
) -> Report:
    """`given`, `reset` and the functions in `options` are the library's, and come before the target's own."""
    require_readable([inputs_file], trust)
    target = load_target(spec, trust, device, python)
    target.reset, decoding = reset or target.reset, None
    if target.prompt is not None:
        decoding = requested(
            target.model, target.prompt, target.generate, target.settings or {}, reset=target.reset
        )
        no_inputs = target.inputs is None and inputs_file is None and given is None
        if no_inputs and not is_transformers_model(target.model):
            return accept.apply(with_loading(run_generation_alone(decoding, checks), (target,), []))
    inputs = choose_inputs((target,), inputs_file, trust) if given is None else ChosenInputs(given)
    options = replace(
        options,
        fresh=options.fresh or target.fresh,
        save=options.save or target.save,
        load=options.load or target.load,
        new_process=partial(_reloaded, target, trust, device, python),
        generation=decoding,
    )
    every = all_batches(inputs.first, inputs.more if batches is None else batches)
    report = run_battery(target.model, every, target.reset, checks, options)
    return accept.apply(with_loading(report, (target,), inputs.notes))


def _reloaded(
    target: Target,
    trust: Trust,
    device: str | None,
    python: Path | None,
    checkpoint: Path,
    modes: dict[str, bool],
) -> AbstractContextManager[Runner]:
    """The target in a new process, which shares no global, cache or hash seed with this one."""
    if python is not None:
        return _in_new_worker(target, load_target(target.spec, trust, device, python), checkpoint, modes)
    return in_new_process(partial(_load, target.spec, trust, device, checkpoint, modes))


@contextmanager
def _in_new_worker(
    first: Target, again: Target, checkpoint: Path, modes: dict[str, bool]
) -> Iterator[Runner]:
    runner = again.model.runner
    try:
        runner.link.substitute_unsent(Inputs.of(again.inputs), Inputs.of(first.inputs))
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
