"""Dynamic quantisation takes one scale from the whole batch, so each row's rounding depends on the rest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from stillsame.checks.context import CheckContext
from stillsame.comparison.causes.labels import A_AND_B
from stillsame.comparison.quantisation.faults import wrong_kernels
from stillsame.comparison.result import Result
from stillsame.core.capabilities.quantisation import quantisers_of
from stillsame.errors import NotApplicable, StepFailed
from stillsame.wording import scientific

Check = Callable[[CheckContext], Result]


def apart_from_quantisation(check: Check) -> Check:
    """Where the check fails on a quantised model with sound kernels, its float form has the last word."""

    def run(context: CheckContext) -> Result:
        result = check(context)
        if result.agrees or result.status == "skipped" or not (quantisers := quantisers_of(context.runner)):
            return result
        try:
            with quantisers.taken_out({}, context.sides[0].inputs) as plain:
                if wrong_kernels(plain.kernels, A_AND_B):
                    return result
                again = check(context.with_runner(plain.runner))
        except (NotApplicable, StepFailed):
            return result
        if not again.agrees:
            return again if again.findings else result
        gap = next(
            (finding.evidence["gap"] for finding in result.findings if "gap" in finding.evidence), None
        )
        note = (
            "Quantised activations are rounded differently with other rows or padding beside them"
            f"{f', which moves the outputs by {scientific(gap)}' if gap else ''}. Without that, they agree."
        )
        return replace(again, status="rounding", notes=[*again.notes, note])

    return run
