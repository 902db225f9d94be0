"""Runs the `length` check on two loaded targets: each input that it makes is compared like the first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stillsame.api.pair import Pair
from stillsame.backends.registry import Opened, running
from stillsame.backends.torch.decoding.stepwise import stepwise
from stillsame.checks.length.cases import Batch
from stillsame.checks.length.limits import Limits
from stillsame.checks.length.search import Search
from stillsame.checks.varying import input_arrays
from stillsame.comparison.result import Result, report_of
from stillsame.comparison.side import Side
from stillsame.core.capabilities import BindsInputs
from stillsame.core.runner import Inputs
from stillsame.core.values import Array
from stillsame.errors import UsageError, one_line
from stillsame.portable.pretrained import is_pretrained_model
from stillsame.report import Report
from stillsame.report.exhibit import Exhibit
from stillsame.targets.inputs.fit import argument_names
from stillsame.targets.pretrained import is_transformers_model, under_adapter


def with_lengths(report: Report, pair: Pair, inputs: object, *, two_inputs: bool) -> tuple[Report, int]:
    """Also the longest text that both sides ran beyond `inputs`, on which `report` was made."""
    result, reached = Result("skipped", "the outputs differ already"), 0
    if two_inputs:
        result = Result("skipped", "each side has inputs of its own").as_requested()
    elif report.verdict == "inconclusive":
        result = Result("skipped", "the outputs are undecided")
    elif report:
        result, reached = _searched(pair, inputs)
    known = {(finding.kind, finding.where) for finding in report.findings}
    new = [f for f in result.findings if not (f.accepted and (f.kind, f.where) in known)]
    own = report_of({"length": replace(result, findings=new or result.findings)})
    findings = [*report.findings, *(own.findings if new else ())]
    return replace(report, checks=[*report.checks, *own.checks], findings=findings), reached


def _searched(pair: Pair, inputs: object) -> tuple[Result, int]:
    source = pair.b if isinstance(pair.a.model, Opened) else pair.a
    models = pair.a.model, pair.b.model
    limits = Limits.of([vars(model.config) for model in models if is_transformers_model(model)])
    with running(source.model, "a", pair.reset) as runner:
        side = Side(runner, Inputs.of(_with_token_types(inputs, models) if limits.segments > 1 else inputs))
        if not isinstance(runner, BindsInputs) or not (arrays := input_arrays(side)):
            return Result("skipped", "the inputs hold no arrays whose size could change"), 0
        batch = Batch(arrays)
        sizes = [leaf.data.size for leaf in side.native.outputs.values() if isinstance(leaf, Array)]
        search = Search(
            batch,
            partial(_judged, pair, side),
            partial(_decoded, pair, side) if batch.is_text and all(map(_cache_name, models)) else None,
            limits,
            max(sizes, default=0) / max(1, batch.shape[0] * batch.shape[1]) if len(batch.shape) > 1 else 0,
            pair.options.search,
            pair.options.max_length,
        )
        return search.run(), search.reached


def _with_token_types(inputs: object, models: tuple[Any, Any]) -> object:
    """The default spelt out, so that it can be varied. A file that takes them was given them already."""
    takes = all(
        is_transformers_model(model) and "token_type_ids" in argument_names(model) for model in models
    )
    if takes and isinstance(inputs, dict) and "input_ids" in inputs and "token_type_ids" not in inputs:
        return inputs | {"token_type_ids": inputs["input_ids"] * 0}
    return inputs


def _judged(pair: Pair, side: Side, batch: Batch) -> Result:
    if misfit := next(_misfits(pair, input_arrays(side), batch), None):
        return Result("skipped", misfit)
    inputs = side.given(dict(batch.arrays)).inputs
    result = _compared(pair, (pair.a.model, pair.b.model), inputs)
    shown = {path: array.data for path, array in batch.arrays.items()}
    if not inputs.kwargs:
        shown = {f"arr_{number}": data for number, data in enumerate(shown.values())}
    if len(shown) == len(inputs.args) + len(inputs.kwargs):  # else a file of arrays could not replay it
        result.findings = [
            replace(f, exhibit=replace(f.exhibit or Exhibit(None, None, False), inputs=shown))
            for f in result.findings
        ]
    return result


def _misfits(pair: Pair, given: dict[str, Array], batch: Batch) -> Iterator[str]:
    """What an exported file declares that it does not take."""
    for target in (pair.a, pair.b):
        shapes = target.model.input_shapes if isinstance(target.model, Opened) else {}
        names = list(shapes) if given.keys() & shapes.keys() else list(given)  # renamed ones go by order
        for name, shape in zip(names, shapes.values(), strict=False):
            sizes = zip(shape or (), batch.arrays[name].data.shape if name in given else (), strict=False)
            if any(fixed not in (None, size) for fixed, size in sizes):
                yield f"{target.spec.label} has fixed sizes"
        masked = any("mask" in name.lower() for name in [*shapes, *names[: len(shapes)]])
        if shapes and not masked and batch.real is not None and not batch.real[:, 0].all():
            yield f"{target.spec.label} takes no mask"


def _cache_name(model: Any) -> str:
    """The argument that takes the cache of a decoder-only language model in this process, if it is one."""
    base = under_adapter(model)
    names = argument_names(base) if is_pretrained_model(base) and base.can_generate() else []
    found = (name for name in ("cache", "past_key_values", "cache_params") if name in names)
    return "" if "decoder_input_ids" in names else next(found, "")


def _decoded(pair: Pair, side: Side, batch: Batch) -> Result:
    a, b = (stepwise(target.model, _cache_name(target.model)) for target in (pair.a, pair.b))
    ids = torch.from_numpy(batch.arrays[batch.main].data).to(pair.a.model.device)
    return _compared(pair, (a, b), Inputs((ids,)))


def _compared(pair: Pair, models: tuple[Any, Any], inputs: Inputs) -> Result:
    try:
        report = pair.compare(inputs, models)
        if report.verdict == "differs" and (refusal := _refusal(pair, models, inputs)):
            return Result("skipped", refusal)
    except UsageError as mistake:
        return Result("skipped", one_line(mistake, 100))
    outputs = next(check for check in report.checks if check.name == "outputs")
    undecided = next((check for check in report.checks if check.status == "inconclusive"), None)
    if report.verdict == "inconclusive" and undecided:
        return Result("inconclusive", undecided.reason)
    return Result("differs" if report.findings else outputs.status, None, report.findings)


def _refusal(pair: Pair, models: tuple[Any, Any], inputs: Inputs) -> str | None:
    """That both raise is no difference. Nor is the guard of a PyTorch file, which declares no ranges."""
    failures = []
    for model in models:
        with running(model, "the model", pair.reset) as runner:
            failure = runner.run(inputs).failure
        if failure and isinstance(model, Opened) and model.module is not None:
            return "the exported file refuses it"
        failures.append(failure)
    return "both raise" if all(failures) else None
