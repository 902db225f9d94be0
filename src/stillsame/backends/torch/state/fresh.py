"""A new instance to load a checkpoint into. Loading into the one that wrote it hides most faults."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stillsame.backends.torch.private import built_from_config, is_freed, storage_key
from stillsame.backends.torch.shards import local
from stillsame.backends.torch.state.device_maps import is_spread, spread_like
from stillsame.backends.torch.state.placement import Placement
from stillsame.backends.torch.state.reachable import everything, inner_tensors
from stillsame.backends.torch.state.snapshot import is_large_and_plain
from stillsame.errors import UsageError, users_mistake
from stillsame.portable.pretrained import is_pretrained_model as is_pretrained_model

# By name, since transformers puts wrappers of its own in the place of torch's.
_DRAWS = ("normal_", "uniform_", "kaiming_uniform_")


def saved_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    found = model.state_dict().items()
    return {key: local(t) for key, t in found if isinstance(t, torch.Tensor) and not nn.parameter.is_lazy(t)}


class _CheapInitialisation(TorchFunctionMode):
    """Fills a large parameter by repeating a few draws: it needs other values, not independent ones.

    Draws under a seed of the model's own are left alone, since a new instance has to repeat those.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seed = torch.initial_seed()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        draws = getattr(func, "__name__", "") in _DRAWS
        if not draws or kwargs.get("generator") is not None or torch.initial_seed() != self._seed:
            return func(*args, **kwargs)
        tensor, rest = (args[0], args[1:]) if args else (kwargs.pop("tensor"), ())
        if not (isinstance(tensor, nn.Parameter) and tensor.ndim > 1 and is_large_and_plain(tensor)):
            return func(tensor, *rest, **kwargs)
        # Each row is the one before, moved on by one draw. Whole rows are drawn, so the fan-in stays.
        rows = tensor.data.view(len(tensor), -1)
        drawn = func(rows.new_empty(len(rows) // rows.shape[1] + 2, rows.shape[1]), *rest, **kwargs)
        rows.copy_(drawn.as_strided(rows.shape, (1, 1)))
        return tensor


def from_config(model: Any) -> nn.Module | None:
    """None unless the model has a config that describes it as it is now."""
    if not is_pretrained_model(model):
        return None
    with _CheapInitialisation():
        built = built_from_config(model, Placement.of(model.modules()).dtype)
    if built is None:
        return None
    ours, theirs = ({key: (t.shape, type(t)) for key, t in saved_tensors(m).items()} for m in (model, built))
    return spread_like(model, built) if ours == theirs else None


def same_weights(a: nn.Module, b: nn.Module) -> bool:
    ours, theirs = saved_tensors(a), saved_tensors(b)
    return (
        ours.keys() == theirs.keys()
        and any(tensor.is_floating_point() for tensor in ours.values())
        and all(_equal(tensor, theirs[key]) for key, tensor in ours.items())
    )


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    ours, theirs = inner_tensors(a), inner_tensors(b)
    if ours[0] is not a or theirs[0] is not b:
        return len(ours) == len(theirs) and all(map(_equal, ours, theirs))
    plain = a.layout == b.layout == torch.strided and not (a.is_meta or b.is_meta)
    return plain and a.dtype == b.dtype and torch.equal(a, b.to(a.device))


def built(build: Callable[[], object], placement: Placement, like: object = None) -> nn.Module:
    with users_mistake("fresh()", "It must build a model with no arguments."):
        model = build()
    if not isinstance(model, nn.Module):
        raise UsageError(f"fresh() returned a {type(model).__name__}. It must return a new torch.nn.Module.")
    if isinstance(like, nn.Module) and is_spread(like):
        return spread_like(like, model)
    elsewhere = placement.device not in (None, Placement.of(model.modules()).device)
    return model.to(placement.device) if elsewhere else model


def scramble(model: nn.Module) -> None:
    """Overwrite what a checkpoint should bring back: saved tensors, and whatever can be trained."""
    trainable = [
        value for value in everything([model]) if isinstance(value, nn.Parameter) and value.requires_grad
    ]
    scramble_tensors([*saved_tensors(model).values(), *trainable])


def scramble_tensors(tensors: Iterable[torch.Tensor]) -> None:
    done = set()
    for tensor in (part for whole in tensors for part in inner_tensors(local(whole))):
        plain = (
            not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and 0 not in tensor.stride()
        )
        if not (plain and tensor.is_floating_point() and tensor.dtype.itemsize > 1) or is_freed(tensor):
            continue
        view = (storage_key(tensor) or id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride())
        if view not in done:
            done.add(view)
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.mul_(1.25).add_(0.05)  # through `.data`, which a pending backward pass cannot see
