"""`generation`: decoding does what its settings say."""

from __future__ import annotations

from contextlib import ExitStack
from functools import cache, partial

from stillsame.backends.registry import decoder_for, running
from stillsame.checks.context import CheckContext, attempted
from stillsame.comparison.result import Result
from stillsame.core.capabilities.decoding import Request
from stillsame.generation.check import GenerationCheck
from stillsame.generation.engine import Engine
from stillsame.generation.scoring import Scorer


def run(context: CheckContext) -> Result:
    if context.options.generation is None:
        return Result("skipped", "there is nothing to decode from")
    return judged(context.options.generation)


def judged(
    request: Request,
    *,
    samples: int | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    precision: str | None = None,
) -> Result:
    def checked() -> Result:
        with decoder_for(request) as decoder, ExitStack() as stack:

            def scorer() -> Scorer:
                from stillsame.backends.torch.decoding.rows import token_batch

                runner = stack.enter_context(running(request.model, "the model", request.reset))
                return Scorer(runner, partial(token_batch, request.model))

            engine = Engine(cache(scorer), precision)
            return GenerationCheck(decoder, request.settings, samples, seed, tolerance, engine).run()

    return attempted(checked)
