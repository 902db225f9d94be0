"""Compares two networks on the inputs that were chosen: one batch, a file of examples, and other lengths."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from stillsame.api.compare_models import compare_models
from stillsame.api.lengths import with_lengths
from stillsame.api.pair import Pair
from stillsame.api.survey import Survey
from stillsame.report import Report
from stillsame.targets.inputs.choose import ChosenInputs
from stillsame.targets.pretrained import is_transformers_model


def compare_on(
    pair: Pair, inputs: ChosenInputs, inputs_b: object, batches: Iterable[object] | None
) -> tuple[Report, int]:
    """Also the longest text that both sides ran, if it is longer than the first batch."""
    options, more = pair.options, batches or inputs.more or None
    survey = Survey.of(pair, inputs.stream) if inputs.stream else None
    if survey is not None:
        more = [*(more or ()), *survey.worst_batches()] or None
    report = compare_models(
        pair.a.model, pair.b.model, inputs.first, options, batches=more, inputs_b=inputs_b, reset=pair.reset
    )
    if survey is not None:
        report = replace(report, notes=[*survey.notes(report), *report.notes], data=survey.totals())
    made = inputs.made_for is not None and is_transformers_model(inputs.made_for.model)
    asked = options.search or options.max_length or "length" in (options.checks or ())
    if not (asked or (made and options.wants("length"))):
        return report, 0
    return with_lengths(report, pair, inputs.first, two_inputs=inputs_b is not None)
