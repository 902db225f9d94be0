"""How inputs meet a model's signature, and the mistakes that a caller can make there."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.arrays import replaced
from stillsame.backends.torch.run.lookups import BAD_INDICES
from stillsame.backends.torch.state.reachable import outermost_modules
from stillsame.core.runner import Inputs
from stillsame.core.values import Tree
from stillsame.errors import OutOfResources
from stillsame.wording import count, listing

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_WRONG_ARGUMENTS = re.compile(
    r"unexpected keyword argument|required (positional|keyword-only) argument|positional arguments? but"
    r"|is missing value for argument|expected at most \d+ argument|Unknown keyword argument"
)


def _signature(model: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(private.unwrapped(model).forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):  # TorchScript and C functions have none
        return None


def by_name(model: Any, inputs: Inputs) -> dict[Any, Any]:
    """The arguments under the names that the model gives them."""
    signature = _signature(model)
    parameters = signature.parameters.values() if signature else ()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    positional = {names[i] if i < len(names) else i: value for i, value in enumerate(inputs.args)}
    return {**positional, **inputs.kwargs}


def wrong_arguments(model: Any, inputs: Inputs, error: str) -> str | None:
    signature = _signature(model)
    if signature is None:
        return f"the inputs do not fit the model ({error})." if _WRONG_ARGUMENTS.search(error) else None
    takes = [name for name, parameter in signature.parameters.items() if parameter.kind in _NAMED]
    unknown = [repr(name) for name in inputs.kwargs if name not in takes]
    try:
        signature.bind(*inputs.args, **inputs.kwargs)
    except TypeError as mismatch:
        given = (
            count(len(inputs.args), "positional argument")
            if inputs.args
            else listing(map(repr, inputs.kwargs))
        )
        return (
            f"the inputs are {given or 'empty'}, but the model takes {listing(takes) or 'none'} "
            f"({mismatch}). "
            "A tuple is positional arguments, a mapping keyword arguments, anything else one argument."
        )
    if takes and unknown and takes[0] not in by_name(model, inputs):  # swallowed by **kwargs
        return f"the inputs hold {listing(unknown)}, but the model takes {listing(takes)}. Rename them."
    return None


def wrong_rank(model: Any, inputs: Inputs, error: str, runs: Callable[[Inputs], bool]) -> str | None:
    """Found by experiment: the model runs once an input has an axis more or fewer."""
    if BAD_INDICES.search(error):  # dropping an axis may drop the bad value too
        return None
    names = list(by_name(model, inputs))
    given = [*inputs.args, *inputs.kwargs.values()]
    places = [i for i, value in enumerate(given) if isinstance(value, torch.Tensor)]
    for chosen in [places, *([i] for i in places if len(places) > 1)] if places else []:
        for change in _rank_changes():
            tried = [change(value) if i in chosen else value for i, value in enumerate(given)]
            changed = [i for i in chosen if tried[i].ndim != given[i].ndim]
            split = len(inputs.args)
            other = Inputs(tuple(tried[:split]), dict(zip(inputs.kwargs, tried[split:], strict=True)))
            if changed and _runs_in_memory(runs, other):
                first = changed[0]
                return (
                    f"the input {names[first]!r} has shape {list(given[first].shape)}, "
                    f"but the model needs {count(tried[first].ndim, 'axis', 'axes')}. "
                    f"It runs with shape {list(tried[first].shape)}: check the batch axis."
                )
    return None


def _runs_in_memory(runs: Callable[[Inputs], bool], inputs: Inputs) -> bool:
    try:
        return runs(inputs)
    except OutOfResources:  # an axis too many can broadcast to any size
        return False


def _rank_changes() -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    yield lambda tensor: tensor[None]
    yield lambda tensor: tensor[0] if tensor.ndim and len(tensor) else tensor
    yield lambda tensor: tensor[:, None] if tensor.ndim else tensor
    yield lambda tensor: tensor[..., None]
    yield lambda tensor: tensor[..., 0] if tensor.ndim and tensor.shape[-1] else tensor
    yield lambda tensor: tensor[None, None]
    yield lambda tensor: tensor.flatten(1) if tensor.ndim > 2 else tensor


def modules_among(inputs: Inputs) -> list[nn.Module]:
    """They are not copied, so they have to be put back."""
    leaves = (leaf for _, leaf in nested.leaves((inputs.args, dict(inputs.kwargs))))
    functions = (leaf for leaf in leaves if callable(leaf) and not isinstance(leaf, type))
    return [module for function in functions for module in outermost_modules(function).values()]


def copied(inputs: Inputs, change: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
    """Inputs that the model may write into."""

    def own(tensor: torch.Tensor) -> torch.Tensor:
        return change(tensor.detach().clone()).requires_grad_(tensor.requires_grad)

    return Inputs(*nested.map_tensors(own, (inputs.args, dict(inputs.kwargs))))


def edited(model: Any, inputs: Inputs, values: Tree) -> Inputs:
    """A copy, with other arrays under the paths that a run's recorded inputs have."""
    inputs = copied(inputs, lambda tensor: tensor)
    named = by_name(model, inputs)
    new = replaced(named, values)
    positional = [new[name] for name in list(named)[: len(inputs.args)]]
    return Inputs(tuple(positional), {name: new[name] for name in inputs.kwargs})
