"""Compares two targets: loads them, chooses inputs, and adds what loading found to the models' report."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stillsame.api.adapter_settings import with_adapter_keys
from stillsame.api.compare_models import Options
from stillsame.api.compare_on import compare_on
from stillsame.api.compare_stages import StageComparison
from stillsame.api.guards import reporting
from stillsame.api.pair import Pair
from stillsame.api.unloaded import blame_unloaded_weights
from stillsame.errors import UsageError
from stillsame.report import CheckResult, Finding, Report
from stillsame.targets.inputs.choose import ChosenInputs, choose_inputs
from stillsame.targets.inputs.files import require_readable
from stillsame.targets.libraries.sentences import stop_at_the_same_step
from stillsame.targets.load import load_pair
from stillsame.targets.spec import Kind, TargetSpec
from stillsame.targets.target import Target, Trust

# Kinds of target that are no network to run on tensors, each with "module:function" from a `Comparison` to a
# `Report`. The first that either side is takes the pair.
_BY_KIND: dict[Kind, str] = {
    "server": "stillsame.api.compare_servers:compare_servers",
    "gguf": "stillsame.api.compare_gguf:compare_gguf",
    "weights": "stillsame.api.compare_weights:compare_weights",
}


@dataclass(frozen=True)
class Comparison:
    """What the command or the library was asked to compare. Pairs are for `a`, then `b`."""

    specs: tuple[TargetSpec, TargetSpec]
    options: Options
    devices: tuple[str | None, str | None] = (None, None)
    pythons: tuple[Path | None, Path | None] = (None, None)
    trust: Trust = field(default_factory=Trust)
    input_files: tuple[Path, ...] = ()
    inputs: object = None
    batches: Iterable[object] | None = None
    inputs_b: object = None
    reset: Callable[[Any], object] | None = None

    def first_unusable(self, own: Mapping[str, bool]) -> str | None:
        """The first option given that needs two networks to run, or that `own` marks as given."""
        options = self.options
        given = {
            **own,
            "gradients": options.gradients,
            "timing": options.timing or options.timing_budget is not None,
            "the search": options.search,
            "a map of names": options.names is not None,
            "inputs for each side": self.inputs_b is not None or len(self.input_files) > 1,
            "--python": any(self.pythons),
        }
        return next((name for name, is_given in given.items() if is_given), None)


@reporting("outputs")
def compare_targets(asked: Comparison) -> Report:
    require_readable(asked.input_files, asked.trust)
    kinds = {spec.kind for spec in asked.specs}
    if "weights" in (asked.options.checks or ()):  # a model is then taken as its checkpoint
        kinds.add("weights")
    own = next((function for kind, function in _BY_KIND.items() if kind in kinds), None)
    report: Report = (_compare_networks if own is None else pkgutil.resolve_name(own))(asked)
    return asked.options.accept.apply(report)


def _compare_networks(asked: Comparison) -> Report:
    a, b = load_pair(asked.specs, asked.trust, asked.devices, asked.pythons)
    inputs, inputs_b = _inputs(asked, a, b)
    stages = StageComparison(a, b, inputs.first, asked.options.checks)
    stages.before(inputs.probes)
    if not asked.options.runs_networks:
        return with_loading(stages.after(Report([])), (a, b), [])
    inputs = stages.with_a_picture(inputs)
    stop_at_the_same_step(a, b, inputs.first, inputs.first if inputs_b is None else inputs_b)
    pair = Pair(a, b, asked.options, asked.reset or _reset(a, b))
    report, reached = compare_on(pair, inputs, inputs_b, asked.batches)
    report = replace(report, findings=[with_adapter_keys(finding, a, b) for finding in report.findings])
    report = blame_unloaded_weights(stages.after(report, reached), a, b, asked.options.accept)
    return with_loading(report, (a, b), inputs.notes)


def _inputs(asked: Comparison, a: Target, b: Target) -> tuple[ChosenInputs, object]:
    """Those for both sides, and those for `b` if it has its own."""
    if asked.inputs is not None:
        return ChosenInputs(asked.inputs), asked.inputs_b
    if len(asked.input_files) < 2:
        file = next(iter(asked.input_files), None)
        return choose_inputs((a, b), file, asked.trust, streamed=asked.inputs_b is None), asked.inputs_b
    for_a, for_b = (
        choose_inputs((target,), file, asked.trust)
        for target, file in zip((a, b), asked.input_files, strict=True)
    )
    if for_a.more or for_b.more:
        raise UsageError("With --inputs given twice, each file is one batch. Give at most 8 prompts in each.")
    return replace(for_a, notes=[*for_a.notes, *for_b.notes]), for_b.first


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


def with_loading(report: Report, targets: Sequence[Target], input_notes: list[str]) -> Report:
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
