"""Loads targets, calls the library, and adds what loading found to its report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import stillsame
from stillsame.api.arguments import all_batches
from stillsame.api.check import run_battery, run_generation_alone
from stillsame.api.generation import requested
from stillsame.checks.context import Options
from stillsame.cli import new_process
from stillsame.cli.targets.inputs.choose import choose_inputs
from stillsame.cli.targets.load import load_pair, load_target
from stillsame.cli.targets.pretrained import is_transformers_model
from stillsame.cli.targets.spec import TargetSpec
from stillsame.cli.targets.target import Target, Trust
from stillsame.errors import UsageError
from stillsame.report import AcceptRules, CheckResult, Finding, Report


def compare_targets(
    specs: tuple[TargetSpec, TargetSpec],
    *,
    devices: tuple[str | None, str | None],
    pythons: tuple[Path | None, Path | None],
    judging: dict[str, Any],
    input_files: tuple[Path, ...],
    accept: AcceptRules,
    trust: Trust,
) -> Report:
    a, b = load_pair(specs, trust, devices, pythons)
    options = dict(judging)
    if len(input_files) == 2:
        inputs, for_b = (
            choose_inputs((t,), file, trust) for t, file in zip((a, b), input_files, strict=True)
        )
        if inputs.more or for_b.more:
            raise UsageError(
                "With --inputs given twice, each file is one batch. Give at most 8 prompts in each."
            )
        options["inputs_b"], notes = for_b.first, [*inputs.notes, *for_b.notes]
    else:
        inputs = choose_inputs((a, b), input_files[0] if input_files else None, trust)
        notes = inputs.notes
    report = stillsame.compare(
        a.model,
        b.model,
        inputs.first,
        batches=inputs.more or None,
        reset=_reset(a, b),
        **options,
    )
    return accept.apply(_with_loading(report, (a, b), notes))


def check_target(
    spec: TargetSpec,
    *,
    device: str | None,
    python: Path | None,
    checks: list[str] | None,
    batch_axis: int | None,
    dynamic_axes: dict[str | int, list[int]] | None,
    inputs_file: Path | None,
    accept: AcceptRules,
    trust: Trust,
) -> Report:
    target = load_target(spec, trust, device, python)
    decoding = None
    if target.prompt is not None:
        decoding = requested(
            target.model, target.prompt, target.generate, target.settings or {}, reset=target.reset
        )
        if target.inputs is None and inputs_file is None and not is_transformers_model(target.model):
            return accept.apply(_with_loading(run_generation_alone(decoding, checks), (target,), []))
    inputs = choose_inputs((target,), inputs_file, trust)
    options = Options(
        fresh=target.fresh,
        save=target.save,
        load=target.load,
        new_process=partial(new_process.reloaded, target, trust, device, python),
        batch_axis=batch_axis,
        dynamic_axes=dynamic_axes,
        generation=decoding,
    )
    report = run_battery(target.model, all_batches(inputs.first, inputs.more), target.reset, checks, options)
    return accept.apply(_with_loading(report, (target,), inputs.notes))


def _reset(a: Target, b: Target) -> Callable[[Any], Any] | None:
    """One function that resets either side in its own way. A side with none uses the other's."""
    for_a, for_b = a.reset or b.reset, b.reset or a.reset
    if for_a is None or for_b is None:
        return None

    def reset(model: Any) -> Any:
        # A copy of a side is told by its class.
        is_b = model is b.model or (model is not a.model and type(model) is type(b.model))
        return for_b(model) if is_b else for_a(model)

    return reset


def _with_loading(report: Report, targets: Sequence[Target], input_notes: list[str]) -> Report:
    # A checkpoint that did not load comes first: it is the cause of whatever follows.
    findings: list[Finding] = []
    for target in targets:
        findings += [finding for finding in target.findings if finding not in findings]
    checks = report.checks
    if findings:
        failed = CheckResult("state-dict", "differs", "the checkpoint does not fit the model")
        checks = [failed, *(check for check in checks if check.name != failed.name)]
    notes = [*(note for target in targets for note in target.notes), *input_notes, *report.notes]
    return replace(
        report, checks=checks, findings=[*findings, *report.findings], notes=list(dict.fromkeys(notes))
    )
