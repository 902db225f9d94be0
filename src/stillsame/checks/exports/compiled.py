"""`compile`: torch.compile or jax.jit gives what the model gives."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from stillsame.checks.context import CheckContext
from stillsame.checks.exports.judging import Conversion, after_one_call, harm, summed_up
from stillsame.checks.exports.narrowing import narrowed
from stillsame.checks.exports.probes import probes_of
from stillsame.comparison.pipeline import compare_steady_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities.conversion import Compilation, Converter, OneStepCompiler
from stillsame.core.run import Call
from stillsame.core.runner import Plan
from stillsame.errors import StepFailed


def run(context: CheckContext) -> Result:
    probes = probes_of(context)
    converter, first = probes.converter, probes.groups[0][0].side
    compiler, narrow = "torch.compile", partial(narrowed, converter)
    if isinstance(converter, OneStepCompiler):
        compiler, narrow = converter.compiler, partial(_narrowed_by_layer, converter, converter.compiler)
    conversion = Conversion(
        "compile",
        "the compiled model",
        f"after {compiler}",
        context.tolerance,
        again=lambda side: converter.compiled(Compilation()),
        narrow=narrow,
    )
    with converter.compiled(Compilation()) as compiled:
        # One compiled model serves every form of input, by compiling again where it has to.
        results = [conversion.on_each([probe for group in probes.groups for probe in group], compiled)]
        if results[0].agrees:
            afterwards = converter.after_compiled_call(compiled, first.inputs)
            results.append(harm(after_one_call(first), afterwards, "compile", context.tolerance))
    return summed_up(results, probes)


def _narrowed_by_layer(converter: Converter, compiler: str, plain: Side, result: Result) -> Result:
    def differs_alone(call: Call) -> bool:
        try:
            with converter.compiled(Compilation(only=call.key.path)) as compiled:
                return bool(compare_steady_sides(plain, Side(compiled, plain.inputs)).findings)
        except StepFailed:  # a layer that changes its state does not compile alone
            return False

    def smallest(call: Call) -> Call:
        children = {child.key.path: child for child in call.children}.values()
        return next((smallest(child) for child in children if differs_alone(child)), call)

    culprit, seen = smallest(plain.run(Plan(layers=True)).root), result.findings[0]
    alone = "compiling this layer alone shows it" if culprit.key.path else "no smaller layer shows it alone"
    evidence = {k: v for k, v in seen.evidence.items() if k not in ("also_at", "input", "layer_gap", "role")}
    finding = replace(
        seen,
        kind="fused-path",
        where=culprit.key.path,
        source=culprit.source,
        message=f"{compiler} changes the results; {alone}",
        evidence={**evidence, "layer_type": culprit.layer_type},
        fix="Look for Python code that acts otherwise when traced: it runs once, on arrays with no values.",
    )
    return replace(result, findings=[finding])
