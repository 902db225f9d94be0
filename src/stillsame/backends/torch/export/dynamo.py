"""Finds the parts of a model that came compiled, and takes their wrappers off or puts ours on."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.state.reachable import named_modules
from stillsame.core.values import within


@dataclass(frozen=True)
class Settings:
    backend: str | Callable[..., Any] = "inductor"
    dynamic: bool | None = None


def _settings_of(function: Any) -> Settings | None:
    """What `torch.compile` was given, if it made this function."""
    given = private.compiled_with(function)
    return Settings(*given) if given else None


def _wrappers(model: Any) -> Iterator[nn.Module]:
    for module in (model, *named_modules(model).values()):
        if isinstance(module, nn.Module):
            yield from (module, *private.submodules(module).values())


def compiled_parts(model: Any) -> dict[str, Settings]:
    """By path: the modules that came compiled."""
    paths = {id(module): path for path, module in named_modules(model).items()}
    found = {}
    for module in _wrappers(model):
        for name in ("forward", private.COMPILED_CALL):
            if settings := _settings_of(vars(module).get(name)):
                found[paths[id(private.unwrapped(module))]] = settings
    return {"": own} if (own := _settings_of(model)) else found


def settings_at(path: str, parts: dict[str, Settings]) -> Settings:
    return next((parts[part] for part in parts if within(path, part)), next(iter(parts.values())))


def bare(model: Any) -> Any:
    """Without a wrapper that `torch.compile` put round all of it."""
    if isinstance(model, nn.Module):
        return private.submodules(model).get(private.COMPILED_CHILD, model)
    return getattr(model, private.COMPILED_FUNCTION) if _settings_of(model) else model


@contextmanager
def entry(holder: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    """Undoes this one change alone, so that what the compiler does to the model stays to be seen."""
    had, old = key in holder, holder.get(key)
    holder[key] = value
    try:
        yield
    finally:
        if had:
            holder[key] = old
        else:
            holder.pop(key, None)


def uncompiled(module: nn.Module) -> Iterator[AbstractContextManager[None]]:
    if vars(module).get(private.COMPILED_CALL) is not None:
        yield called_through(module, None)
    if _settings_of(forward := vars(module).get("forward")):
        yield entry(vars(module), "forward", getattr(forward, private.COMPILED_FUNCTION))
    for name, child in private.submodules(module).items():
        if bare(child) is not child:
            yield entry(private.table_of_children(module), name, bare(child))


def called_through(module: nn.Module, function: Callable[..., Any] | None) -> AbstractContextManager[None]:
    """As `Module.compile` does it."""
    return entry(vars(module), private.COMPILED_CALL, function)


def own_recompile_count() -> dict[str, Any]:
    """Where torch can, our entries in a function's cache do not count against the user's limit."""
    return dict.fromkeys({"isolate_recompiles"} & inspect.signature(torch.compile).parameters.keys(), True)
