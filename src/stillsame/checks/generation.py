"""`generation`: decoding does what its settings say."""

from __future__ import annotations

from stillsame.backends.registry import decoder_for
from stillsame.checks.context import CheckContext, attempted
from stillsame.comparison.result import Result
from stillsame.core.capabilities.decoding import Request
from stillsame.generation.check import GenerationCheck


def run(context: CheckContext) -> Result:
    if context.options.generation is None:
        return Result("skipped", "there is nothing to decode from")
    return judged(context.options.generation)


def judged(
    request: Request, *, samples: int | None = None, seed: int = 0, tolerance: float | None = None
) -> Result:
    def checked() -> Result:
        with decoder_for(request) as decoder:
            return GenerationCheck(decoder, request.settings, samples, seed, tolerance).run()

    return attempted(checked)
