"""Takes apart the dict that a user's `setup()` returns."""

from __future__ import annotations

import copy
import random
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler

from stillsame.backends.torch import nested
from stillsame.backends.torch.arrays import Copier
from stillsame.backends.torch.state import generators, reachable
from stillsame.backends.torch.state.attributes import take_model_state, transplant
from stillsame.core.state import Attribute, AttributePair, Part, Sort
from stillsame.core.values import Opaque, Tree, join

_DEEPEST = 3
_Parts = Iterator[tuple[str, Part]]


def parts_of(state: MutableMapping[str, Any]) -> dict[str, Part]:
    """An object that several others hold goes by its shortest path."""
    parts: dict[str, Part] = {}
    seen: set[int] = set()
    queue = deque((str(key), state, key, 0, False) for key in state)
    while queue:
        path, holder, key, depth, in_data = queue.popleft()
        value = holder[key]
        if not isinstance(value, int | float | str | None):
            if id(value) in seen:
                continue
            seen.add(id(value))
        in_data |= isinstance(value, DataLoader | Sampler | Iterator)
        if inner := _opened(value, depth):
            queue.extend((join(path, str(name)), inner, name, depth + 1, in_data) for name in inner)
        else:
            parts.update(_parts(path, value, partial(holder.__setitem__, key), in_data=in_data))
    return parts


def global_generators() -> dict[str, Part]:
    """With their states as they are now, since these objects are the same in every run."""
    held: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
        "torch.random": (torch.get_rng_state, torch.set_rng_state),
        "numpy.random": (np.random.get_state, np.random.set_state),
        "random": (random.getstate, random.setstate),
    }
    if torch.cuda.is_initialized():
        held["torch.cuda.random"] = (torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all)
    states = {name: get() for name, (get, _) in held.items()}
    return {
        name: Part("generator", partial(recorded, states[name]), put, states[name])
        for name, (_, put) in held.items()
    }


def trained_weights(parts: dict[str, Part]) -> Tree:
    """Parameters alone: running statistics move without any update."""
    return recorded([list(part.handle.parameters()) for part in parts.values() if part.sort == "weights"])


def weight_identities(parts: dict[str, Part], sort: Sort) -> set[int]:
    """Of the parameters that the modules, or the optimizers, hold."""
    handles = [part.handle for part in parts.values() if part.sort == sort]
    if sort == "optimizer":
        return {id(p) for optimizer in handles for group in optimizer.param_groups for p in group["params"]}
    return {id(p) for module in handles for p in module.parameters()}


def _opened(value: Any, depth: int) -> MutableMapping[Any, Any] | None:
    if (
        depth >= _DEEPEST
        or _is_stateful(value)
        or generators.is_generator(value)
        or isinstance(value, Iterator)
    ):
        return None
    if isinstance(value, dict):
        return None if all(isinstance(item, torch.Tensor) for item in value.values()) else value
    return (
        vars(value)
        if reachable.is_plain_object(value) and not isinstance(value, reachable.CONTAINERS)
        else None
    )


def _is_stateful(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _parts(path: str, value: Any, put: Callable[[Any], object], *, in_data: bool) -> _Parts:
    if _is_stateful(value):
        sort = "data" if in_data else _sort_of(value)
        yield path, Part(sort, lambda: recorded(value.state_dict()), partial(_load, value), value)
        if isinstance(value, nn.Module):
            yield from _unsaved(path, value)
    elif generators.is_generator(value):
        take = lambda old: generators.set_state(value, generators.state_of(old))  # noqa: E731
        yield path, Part("generator", lambda: recorded(generators.state_of(value)), take, value)
    elif isinstance(value, Iterator):
        yield path, Part("data", lambda: {"": Opaque("iterator")}, put, value)
    elif not callable(value):
        leaves = [leaf for _, leaf in nested.leaves(value, into_callables=False)]
        tensors = bool(leaves) and all(map(_is_tensor, leaves))
        sort = "data" if in_data else "tensors" if tensors else "value"
        yield path, Part(sort, partial(recorded, value), partial(_copy_or_put, value, put), value)


def _sort_of(value: Any) -> Sort:
    if isinstance(value, nn.Module):
        return "weights"
    if hasattr(value, "param_groups"):
        return "optimizer"
    return (
        "scheduler"
        if hasattr(value, "get_last_lr")
        else "scaler"
        if hasattr(value, "get_scale")
        else "stateful"
    )


def _unsaved(path: str, module: nn.Module) -> _Parts:
    """What a module holds beside its state dict, and gradients that wait for the next step."""
    modules = reachable.named_modules(module)

    def take(new: Attribute, old: Attribute) -> None:
        transplant(AttributePair(old, new), modules, lambda tensor: tensor)

    for name, attribute in take_model_state(modules).attributes.items():
        if not (attribute.saved or attribute.mirrors_saved) and attribute.role not in (
            "method",
            "hook",
            "parameter",
        ):
            sort: Sort = (
                "generator"
                if attribute.role == "generator"
                else "tensors"
                if attribute.holds_tensors
                else "value"
            )
            yield (
                join(path, name),
                Part(sort, partial(_copy_of, attribute), partial(take, attribute), attribute),
            )

    def gradients() -> Tree:
        return recorded({name: p.grad for name, p in module.named_parameters() if p.grad is not None})

    def take_gradients(old: nn.Module) -> None:
        for parameter, source in zip(module.parameters(), old.parameters(), strict=False):
            parameter.grad = None if source.grad is None else source.grad.clone()

    yield join(path, "grad"), Part("value", gradients, take_gradients, module)


def _copy_of(attribute: Attribute) -> Tree:
    return copy.deepcopy(attribute.read(None))


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")


def _load(new: Any, old: Any) -> None:
    new.load_state_dict(copy.deepcopy(old.state_dict()))


def _copy_or_put(new: Any, put: Callable[[Any], object], old: Any) -> None:
    """In place where it can be, since a closure may hold the same tensors."""
    ours, theirs = nested.tensors(new), nested.tensors(old)
    if not ours or {p: t.shape for p, t in ours.items()} != {p: t.shape for p, t in theirs.items()}:
        put(old)
        return
    with torch.no_grad():
        for path, tensor in ours.items():
            tensor.copy_(theirs[path])


def recorded(value: Any) -> Tree:
    return Copier().tree(value)
