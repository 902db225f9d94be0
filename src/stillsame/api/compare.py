"""`stillsame.compare`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from stillsame.api import arguments
from stillsame.api.compare_models import Options, compare_models
from stillsame.report import AcceptRules, Report
from stillsame.targets.inputs.paths import input_file
from stillsame.targets.spec import spec_of


def compare(
    a: object,
    b: object,
    inputs: object = None,
    *,
    batches: Iterable[object] | None = None,
    inputs_b: object = None,
    names: Mapping[str, str] | None = None,
    reset: Callable[[Any], object] | None = None,
    gradients: bool = False,
    accept: str | Iterable[str] | None = None,
    tolerance: float | None = None,
    precision: str | None = None,
    timing: bool = False,
    timing_budget: float | None = None,
    search: bool = False,
    max_length: int | None = None,
    column: str | None = None,
    checks: str | Iterable[str] | None = None,
) -> Report:
    """Are these two the same model? If not: where they part, why, and how to mend it.

    Args:
        a, b: modules, other callables, or targets as the command takes them, such as "model.onnx" or
            "hf:distilbert/distilgpt2". Places are named as in `a`, or as in `b` if only that has modules.
        inputs: a tuple of positional arguments, a mapping of keyword arguments, or the one argument.
            With targets, they may be left out, or be the path of a file as for --inputs.
        batches: more inputs to judge.
        inputs_b: the same inputs as `b` takes them, where the sides take different layouts.
        names: module paths of `a` with those of `b`. Layers are aligned by their values without it.
        reset: called with each model before each run, for models that carry state on purpose.
        gradients: also compare the gradients of parameters and float inputs.
        accept: findings that are intended, as "kind" or "kind:where-glob".
        tolerance: the relative gap to allow after a change made on purpose. Rounding needs none.
        precision: what `b` works in, where it does not show that: "float32", "tf32", "float16",
            "bfloat16", "int8", or a GGUF type such as "q8_0". It is a fact about `b`, not a tolerance.
        timing: also time the two on `inputs`, and name the layer that slowed most.
        timing_budget: how much longer `b` may take, such as 0.1 for 10%. It implies `timing`.
        search: if the two agree, spend up to a minute on other lengths, batch sizes and image sizes.
        max_length: the longest input to make. Lengths that a config names are run up to it at any cost.
        column: the column to read, where `inputs` is the path of a table.
        checks: the names of the checks to run, such as "tokenizer". By default, all that apply.
    """
    rules = AcceptRules(accept)
    arguments.require_functions(reset=reset)
    arguments.require_tolerance(tolerance)
    arguments.require_budget(timing_budget)
    arguments.require_length(max_length)
    picked = arguments.compare_checks(checks)
    gradients, timing = gradients or "gradients" in (picked or ()), timing or "cost" in (picked or ())
    options = Options(rules, tolerance, names, gradients, timing, timing_budget)
    options = replace(options, search=search, max_length=max_length, checks=picked)
    specs = spec_of(a, "a"), spec_of(b, "b")
    options = replace(options, precision=precision).for_targets(specs)
    networks_alone = set(picked or ()) <= {"outputs", "gradients", "cost"}
    files = input_file(inputs, column, specs)
    loaded = all(
        spec.kind in ("object", "exported") and not (spec.arguments or spec.precision) for spec in specs
    )
    if loaded and networks_alone and not (files or search or max_length):
        return compare_models(a, b, inputs, options, batches=batches, inputs_b=inputs_b, reset=reset)
    from stillsame.api.compare_targets import Comparison, compare_targets

    given = Comparison(specs, options, inputs=inputs, batches=batches, inputs_b=inputs_b, reset=reset)
    return compare_targets(replace(given, input_files=files, inputs=None) if files else given)
