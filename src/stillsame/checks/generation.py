"""`generation`: decoding does what its settings say."""

from __future__ import annotations

from stillsame.backends.decoding import Request, opened
from stillsame.backends.protocol import NotApplicable, StepFailed
from stillsame.checks.results import Result
from stillsame.checks.trial import Trial
from stillsame.generation.examination import Examination


def run(trial: Trial) -> Result:
    if trial.options.generation is None:
        return Result("skipped", "there is nothing to decode from")
    return judged(trial.options.generation)


def judged(
    request: Request, *, samples: int | None = None, seed: int = 0, tolerance: float | None = None
) -> Result:
    try:
        with opened(request) as decoder:
            outcome = Examination(decoder, request.settings, samples, seed, tolerance).outcome()
    except NotApplicable as reason:
        return Result("skipped", str(reason))
    except StepFailed as failure:
        return Result("inconclusive", f"it could not be carried out: {failure}")
    return Result(outcome.status, outcome.reason, outcome.findings, outcome.notes)
