"""Refuses a mistaken call before any model runs, or as soon as a run shows the mistake."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import PurePath

from stillsame.comparison.side import Side
from stillsame.core.capabilities import BindsInputs, state_of
from stillsame.core.limits import DEEPEST, is_too_deep
from stillsame.core.lock import one_call_at_a_time
from stillsame.core.runner import Inputs, Runner
from stillsame.errors import UsageError
from stillsame.stages import CHECKS as STAGES
from stillsame.targets.spec import TargetSpec, spec_of
from stillsame.wording import suggestion

COMPARE_CHECKS = ("outputs", "gradients", "cost", "weights", "length", *STAGES)


def all_batches(inputs: object, batches: Iterable[object] | None) -> list[Inputs]:
    if inputs is None:
        raise UsageError("inputs is None. Pass an example batch, or () for a model that takes no arguments.")
    if batches is None:
        return [one_batch(inputs)]
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping | str) or hasattr(batches, "shape"):
        raise UsageError(f"batches is a {type(batches).__name__}. Pass a list of batches, each like inputs.")
    from stillsame.backends.torch.state.generators import seeded

    with one_call_at_a_time(), seeded(0):  # a DataLoader draws from the global generator
        return [one_batch(batch) for batch in (inputs, *batches)]


def one_batch(inputs: object) -> Inputs:
    if is_too_deep(inputs):
        raise UsageError(
            f"The inputs hold themselves, or are nested over the limit of {DEEPEST} levels. "
            "Pass the tensors alone, to a function that builds the rest and calls the model."
        )
    return Inputs.of(inputs)


def to_load(model: object) -> TargetSpec | None:
    """The target that `model` names, unless it is a model already, or a file that opens as it is."""
    spec = spec_of(model, "model") if isinstance(model, str | PurePath) else None
    return spec if spec and (spec.kind != "exported" or spec.arguments) else None


def require_functions(**options: object) -> None:
    for name, value in options.items():
        if value is not None and (
            not callable(value) or (hasattr(value, "state_dict") and not isinstance(value, type))
        ):
            raise UsageError(f"{name} is a {type(value).__name__}. Pass a function, and do not call it.")


def compare_checks(checks: str | Iterable[str] | None) -> list[str] | None:
    if checks is None:
        return None
    names = [checks] if isinstance(checks, str) or not isinstance(checks, Iterable) else list(checks)
    if not names:
        raise UsageError("checks names no check. Leave it out to run all that apply.")
    for name in names:
        if name not in COMPARE_CHECKS:
            advice = suggestion(name, COMPARE_CHECKS, limit=len(COMPARE_CHECKS))
            raise UsageError(f"compare has no check {name!r}. {advice}")
    return names


def require_tolerance(tolerance: object) -> None:
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
        raise UsageError(f"tolerance is {tolerance!r}. Give the relative gap to allow, such as 0.01.")


def require_budget(budget: object) -> None:
    if budget is not None and not (isinstance(budget, Real) and 0 <= float(budget) < math.inf):
        raise UsageError(
            f"timing_budget is {budget!r}. Give the share of time to allow, such as 0.1 for 10%."
        )


def require_length(length: object) -> None:
    if length is not None and not (type(length) is int and length > 0):
        raise UsageError(f"max_length is {length!r}. Give a number of tokens, such as 4096.")


def require_fitting_inputs(side: Side, name: str, *, known_to_fit: bool = False) -> None:
    """`known_to_fit`: another model runs on these inputs, so their rank is not the mistake."""
    if (failure := side.native.failure) and isinstance(side.runner, BindsInputs):
        mistake = side.runner.call_mistake(side.inputs, failure.error, rank=not known_to_fit)
        if mistake:
            raise UsageError(f"{name} cannot be called: {mistake}")


def reversed_names(names: object, a: Runner, b: Runner) -> dict[str, str]:
    """From the user's map of paths in `a` to paths in `b`, the paths that those of `b` go by."""
    if not isinstance(names, Mapping):
        raise UsageError(
            f"names is a {type(names).__name__}. Pass a dict from module paths of a to those of b."
        )
    for side, runner, paths in (("a", a, names.keys()), ("b", b, names.values())):
        known = [path for path in state_of(runner).layer_types if path]
        for path in (path for path in paths if path not in known):
            hint = suggestion(path, known, otherwise="Use the paths of named_modules().")
            raise UsageError(f"names holds {path!r}, but {side} has no such module. {hint}")
    if len(set(names.values())) < len(names):
        raise UsageError(
            "names maps two modules of a to one of b. Leave fused layers out: they are found by value."
        )
    return {theirs: ours for ours, theirs in names.items()}
