"""`stillsame.check_generation`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any

from stillsame.api import arguments
from stillsame.api.guards import reporting
from stillsame.checks.generation import judged
from stillsame.comparison.result import report_of
from stillsame.core.capabilities.decoding import Request
from stillsame.core.precision import precision_named
from stillsame.errors import UsageError
from stillsame.generation.settings import declared
from stillsame.report import AcceptRules, Report

_FEWEST_SAMPLES = 32


@reporting("generation")
def check_generation(
    model: object,
    prompt: object,
    *,
    generate: Callable[[list[int]], object] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    tokenizer: object = None,
    reset: Callable[[Any], object] | None = None,
    samples: int | None = None,
    seed: int = 0,
    accept: str | Iterable[str] | None = None,
    tolerance: float | None = None,
    precision: str | None = None,
    **settings: Any,
) -> Report:
    """Does decoding do what its settings say?

    Args:
        model: a transformers model that generates, or a module or function from token ids to logits.
        prompt: token ids, or text if there is a tokenizer.
        generate: your loop, from the prompt's ids to those of the whole text; by default `model.generate`.
        temperature, top_k, top_p: what the loop promises. None takes the model's generation config, or
            else off. `temperature=0` is greedy and `top_k=0` is off.
        tokenizer: to read a text prompt and spell tokens; by default the one saved with the model.
        reset: called with the model before each run, for models that carry state on purpose.
        samples: the most new tokens to judge; by default from 256 for large models to 2,048 for small ones.
        seed: decides the seeds that the loop is run with.
        accept: findings that are intended, as "kind" or "kind:where-glob".
        tolerance: the relative gap in the logits to allow, for a loop that runs a copy changed on purpose.
        precision: what the loop's engine works in, such as "float16" or "q8_0". Its noise is then measured.
        settings: more of transformers' generation settings, such as `min_p` or `eos_token_id`.
    """
    rules = AcceptRules(accept)
    arguments.require_tolerance(tolerance)
    precision = None if precision is None else precision_named(precision).name
    if samples is not None and not (isinstance(samples, Integral) and samples >= _FEWEST_SAMPLES):
        raise UsageError(f"samples is {samples!r}. Give a number of tokens, at least {_FEWEST_SAMPLES}.")
    if not isinstance(seed, Integral):
        raise UsageError(f"seed is {seed!r}. Give a whole number.")
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, **settings}
    request = requested(model, prompt, generate, given, tokenizer=tokenizer, reset=reset)
    result = judged(request, samples=samples, seed=int(seed), tolerance=tolerance, precision=precision)
    return rules.apply(report_of({"generation": result.as_requested()}))


def requested(
    model: object,
    prompt: object,
    generate: Callable[[list[int]], object] | None,
    settings: Mapping[str, Any],
    *,
    tokenizer: object = None,
    reset: Callable[[Any], object] | None = None,
) -> Request:
    if isinstance(model, type) or not callable(model):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise UsageError(f"model is {what}. Pass a language model, or a function from token ids to logits.")
    arguments.require_functions(generate=generate, reset=reset)
    if generate is not None:
        _require_one_argument(generate)
    if tokenizer is not None and (isinstance(tokenizer, str) or not hasattr(tokenizer, "decode")):
        raise UsageError(f"tokenizer is a {type(tokenizer).__name__}. Pass an object with encode and decode.")
    return Request(model, prompt, generate, declared(settings), tokenizer, reset)


def _require_one_argument(generate: Callable[..., object]) -> None:
    if getattr(generate, "__name__", "") == "generate" and hasattr(
        getattr(generate, "__self__", None), "generation_config"
    ):
        raise UsageError(
            "generate is the model's own method, which takes tensors. Leave generate= out to check it."
        )
    try:
        inspect.signature(generate).bind([])
    except TypeError as error:
        raise UsageError(
            f"generate cannot be called with the prompt alone ({error}). "
            "Give its other arguments with functools.partial or a lambda."
        ) from None
    except ValueError:  # some compiled functions have no signature
        pass
