"""`generation`: decoding does what its settings say."""

from __future__ import annotations

from stillsame.backends.decoding import Request, opened
from stillsame.checks.results import Result
from stillsame.checks.trial import Trial, attempted
from stillsame.generation.examination import Examination


def run(trial: Trial) -> Result:
    if trial.options.generation is None:
        return Result("skipped", "there is nothing to decode from")
    return judged(trial.options.generation)


def judged(
    request: Request, *, samples: int | None = None, seed: int = 0, tolerance: float | None = None
) -> Result:
    def examined() -> Result:
        with opened(request) as decoder:
            outcome = Examination(decoder, request.settings, samples, seed, tolerance).outcome()
        return Result(outcome.status, outcome.reason, outcome.findings, outcome.notes)

    return attempted(examined)
