"""Holds a converted model against the original, on each of the inputs that it has to serve."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from stillsame.checks.damage import damage, with_outputs
from stillsame.checks.exports.variants import InputVariant, InputVariants
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.failure import failure_fault
from stillsame.comparison.pipeline import compare_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import after_calls
from stillsame.core.progress import announce
from stillsame.core.runner import Runner
from stillsame.errors import StepFailed
from stillsame.report import Finding


@dataclass(frozen=True)
class Conversion:
    check: str
    noun: str
    """As in "the traced model"."""
    when: str
    tolerance: float | None
    again: Callable[[Side], AbstractContextManager[Runner]]
    """Converts the model anew, with these inputs."""
    narrow: Callable[[Side, Result], Result] = lambda side, result: result

    def on_each(self, group: list[InputVariant], converted: Runner) -> Result:
        results: list[Result] = []
        for variant in group:
            announce(f"{self.check}: {variant.words or 'the given inputs'}")
            try:
                result = self.on_one(variant, converted)
                if variant.resized and result.findings:
                    result = self._at_other_size(variant, result)
                elif result.findings:
                    result = self.narrow(variant.side, result)
            except StepFailed as failure:
                result = Result(
                    "inconclusive", f"with {variant.words}, {failure}" if variant.words else str(failure)
                )
                return Result.worst([*results, result])
            if variant.words and result.status == "inconclusive":
                result.reason = f"with {variant.words}, {result.reason}"
            if results and not result.findings:  # masks and ties in other inputs say nothing of the model
                result.notes = []
            results.append(result)
            if result.findings:  # any other inputs would show the same fault, at length
                break
        return Result.worst(results)

    def on_one(self, variant: InputVariant, converted: Runner) -> Result:
        when = f"{self.when}, with {variant.words}" if variant.words else self.when
        labels = SideLabels(self.check, "two-models", "the model", self.noun, when)
        side = Side(converted, variant.side.inputs)
        if failure := side.native.failure:  # no attribute of the original could mend that
            return Result.of([failure_fault(failure, side, None)], labels)
        return compare_sides(variant.side, side, labels, self.tolerance)

    def _at_other_size(self, variant: InputVariant, result: Result) -> Result:
        try:
            with self.again(variant.side) as anew:
                mended = self.on_one(variant, anew).agrees
        except StepFailed:
            mended = False
        if not mended and (narrowed := self.narrow(variant.side, result)).findings != result.findings:
            return narrowed
        return replace(result, findings=[self._baked_shape(result.findings[0], mended)])

    def _baked_shape(self, seen: Finding, mended: bool) -> Finding:
        what = f"fails ({seen.message})" if seen.kind in ("raises", "index-out-of-range") else "differs"
        proof = f"converted anew at that size, the outputs {'agree' if mended else 'still differ'}"
        return replace(
            seen,
            kind="baked-shape",
            message=f"{self.noun} agrees at the size that it was made with, and {what} at another",
            confirmed=mended,
            evidence={**seen.evidence, "proof": proof},
            fix="Keep sizes out of Python: no int(), len(), loop or `if` on a dynamic axis. "
            "Or convert once for each size.",
        )


def harm(before: Side, afterwards: Runner, check: str, tolerance: float | None) -> Result:
    """What converting it did to the original."""
    labels = SideLabels(
        check, "after-block", "the model before", "the model after", "after the conversion alone"
    )
    outputs = compare_sides(before, Side(afterwards, before.inputs), labels, tolerance)
    return with_outputs(damage(before.runner, afterwards, labels), outputs)


def after_one_call(side: Side) -> Side:
    """Tracing and compiled calls really run the model. What any call leaves behind is not their doing."""
    return Side(after_calls(side.runner, side.inputs, 1), side.inputs) if side.native.changed_state else side


def summed_up(results: list[Result], variants: InputVariants) -> Result:
    result = Result.worst(results)
    if result.agrees:
        result.reason = "; ".join(filter(None, [result.reason, variants.coverage]))
    return result
