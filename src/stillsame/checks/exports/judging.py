"""Holds a converted model against the original, on each of the inputs that it has to serve."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from stillsame.backends.protocol import StepFailed, Subject
from stillsame.causes.scene import Scene
from stillsame.checks.damage import damage, with_outputs
from stillsame.checks.exports.probes import Probe, Probes
from stillsame.checks.results import Result
from stillsame.checks.trial import fair_contrast
from stillsame.judge.failure import failure_fault
from stillsame.judge.fault import Outcome
from stillsame.judge.side import Side
from stillsame.progress import announce
from stillsame.report import Finding


@dataclass(frozen=True)
class Conversion:
    check: str
    noun: str
    """As in "the traced model"."""
    when: str
    tolerance: float | None
    again: Callable[[Side], AbstractContextManager[Subject]]
    """Converts the model anew, with these inputs."""
    narrow: Callable[[Side, Result], Result] = lambda side, result: result

    def on_each(self, group: list[Probe], converted: Subject) -> Result:
        results: list[Result] = []
        for probe in group:
            announce(f"{self.check}: {probe.words or 'the given inputs'}")
            try:
                result = self.on_one(probe, converted)
                if probe.resized and result.findings:
                    result = self._at_other_size(probe, result)
                elif result.findings:
                    result = self.narrow(probe.side, result)
            except StepFailed as failure:
                result = Result(
                    "inconclusive", f"with {probe.words}, {failure}" if probe.words else str(failure)
                )
                return Result.worst([*results, result])
            if probe.words and result.status == "inconclusive":
                result.reason = f"with {probe.words}, {result.reason}"
            if results and not result.findings:  # masks and ties in other inputs say nothing of the model
                result.notes = []
            results.append(result)
            if result.findings:  # any other inputs would show the same fault, at length
                break
        return Result.worst(results)

    def on_one(self, probe: Probe, converted: Subject) -> Result:
        when = f"{self.when}, with {probe.words}" if probe.words else self.when
        scene = Scene(self.check, "two-models", "the model", self.noun, when)
        side = Side(converted, probe.side.inputs)
        if failure := side.native.failure:  # no attribute of the original could mend that
            return Result.of(Outcome("differs", faults=[failure_fault(failure, side, None)]), scene)
        return fair_contrast(probe.side, side, scene, self.tolerance)

    def _at_other_size(self, probe: Probe, result: Result) -> Result:
        try:
            with self.again(probe.side) as anew:
                mended = self.on_one(probe, anew).status in ("identical", "rounding")
        except StepFailed:
            mended = False
        if not mended and (narrowed := self.narrow(probe.side, result)).findings != result.findings:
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


def harm(before: Side, afterwards: Subject, check: str, tolerance: float | None) -> Result:
    """What converting it did to the original."""
    scene = Scene(check, "after-block", "the model before", "the model after", "after the conversion alone")
    outputs = fair_contrast(before, Side(afterwards, before.inputs), scene, tolerance)
    return with_outputs(damage(before.subject, afterwards, scene), outputs)


def after_one_call(side: Side) -> Side:
    """Tracing and compiled calls really run the model. What any call leaves behind is not their doing."""
    return Side(side.subject.after_calls(side.inputs, 1), side.inputs) if side.native.changed_state else side


def summed_up(results: list[Result], probes: Probes) -> Result:
    result = Result.worst(results)
    if result.status in ("identical", "rounding"):
        result.reason = "; ".join(filter(None, [result.reason, probes.coverage]))
    return result
