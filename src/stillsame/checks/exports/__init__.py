"""`compile`, `export`, `torchscript` and `onnx`: the converted model gives what the original gives."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from stillsame.checks.context import CheckContext
from stillsame.checks.exports.judging import Conversion, after_one_call, harm, summed_up
from stillsame.checks.exports.narrowing import compiler_name, narrowed
from stillsame.checks.exports.variants import InputVariant, InputVariants, variants_of
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities.conversion import (
    Axes,
    Compilation,
    Export,
    Format,
)
from stillsame.core.drafts import temporary_folder
from stillsame.core.runner import Runner
from stillsame.errors import StepFailed
from stillsame.report import Finding
from stillsame.wording import count


def compile_(context: CheckContext) -> Result:
    variants = variants_of(context)
    converter, first = variants.converter, variants.groups[0][0].side
    conversion = Conversion(
        "compile",
        "the compiled model",
        f"after {compiler_name(converter)}",
        context.tolerance,
        again=lambda side: converter.compiled(Compilation()),
        narrow=partial(narrowed, converter),
    )
    with converter.compiled(Compilation()) as compiled:
        # One compiled model serves every form of input, by compiling again where it has to.
        results = [conversion.on_each([variant for group in variants.groups for variant in group], compiled)]
        if results[0].agrees:
            afterwards = converter.after_compiled_call(compiled, first.inputs)
            results.append(harm(after_one_call(first), afterwards, "compile", context.tolerance))
    return summed_up(results, variants)


def export(context: CheckContext) -> Result:
    return _through_file(context, "export", "the exported program", "after torch.export")


def torchscript(context: CheckContext) -> Result:
    return _through_file(context, "torchscript", "the traced model", "after torch.jit.trace")


def onnx(context: CheckContext) -> Result:
    return _through_file(context, "onnx", "the ONNX model", "after export to ONNX")


def _through_file(context: CheckContext, check: Format, noun: str, when: str) -> Result:
    variants = variants_of(context)
    conversion = Conversion(check, noun, when, context.tolerance, partial(_at_one_size, variants, check))
    result = summed_up([_on_group(group, variants, check, conversion) for group in variants.groups], variants)
    if more := len(variants.groups) - 1:
        result.notes.append(
            f"The batches took {count(more, 'more export')}: they differ in inputs that are not tensors, "
            "or in the size of an axis that is not in dynamic_axes."
        )
    return result


def _on_group(
    group: list[InputVariant], variants: InputVariants, check: Format, conversion: Conversion
) -> Result:
    side = group[0].side
    with _exported(variants, check, side, variants.axes) as made:
        before = after_one_call(side) if check == "torchscript" else side
        if made.fakes:
            harmed = Result("differs", findings=[_fakes_left(made.fakes, check)])
        else:
            harmed = harm(before, made.afterwards, check, conversion.tolerance)
        if made.artefact is None:
            return Result.worst([harmed, Result("inconclusive", made.refusal)])
        return Result.worst([harmed, conversion.on_each(group, made.artefact)])


def _fakes_left(paths: list[str], check: str) -> Finding:
    return Finding(
        check=check,
        kind="state-changed",
        where=paths[0],
        message="the original is left holding one of the tracer's fake tensors, which has no values",
        evidence={"when": "after the conversion alone", **({"also_at": paths[1:]} if paths[1:] else {})},
        fix="Do not fill the cache while torch.compiler.is_exporting(), or export a deep copy.",
    )


@contextmanager
def _exported(variants: InputVariants, check: Format, side: Side, axes: Axes) -> Iterator[Export]:
    with temporary_folder() as folder:
        yield variants.converter.exported(check, side.inputs, axes, folder)


@contextmanager
def _at_one_size(variants: InputVariants, check: Format, side: Side) -> Iterator[Runner]:
    with _exported(variants, check, side, {}) as made:
        if made.artefact is None:
            raise StepFailed(made.refusal)
        yield made.artefact
