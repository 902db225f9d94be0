"""Every use that compiling makes of what torch keeps private."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.exporters.noise import quiet
from stillsame.backends.torch.reachable import closure_of, named_modules
from stillsame.trace.values import within

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_MOST_RECOMPILES = 1024
_ORIGINAL = "_torchdynamo_orig_callable"


@dataclass(frozen=True)
class Settings:
    backend: str | Callable[..., Any] = "inductor"
    dynamic: bool | None = None


def _settings_of(function: Any) -> Settings | None:
    """What `torch.compile` was given, if it made this function."""
    if not (inspect.isfunction(function) and hasattr(function, _ORIGINAL)):
        return None
    context = closure_of(function).get("self")
    backend = getattr(context, "callback", None)
    if not callable(backend):  # `torch.compiler.disable` wraps functions too
        return None
    while inner := getattr(backend, "_torchdynamo_orig_backend", getattr(backend, _ORIGINAL, None)):
        backend = inner
    return Settings(backend, getattr(context, "_dynamic", None))


def _wrappers(model: Any) -> Iterator[nn.Module]:
    for module in (model, *named_modules(model).values()):
        if isinstance(module, nn.Module):
            yield from (module, *private.submodules(module).values())


def compiled_parts(model: Any) -> dict[str, Settings]:
    """By path: the modules that came compiled."""
    paths = {id(module): path for path, module in named_modules(model).items()}
    found = {}
    for module in _wrappers(model):
        for name in ("forward", "_compiled_call_impl"):
            if settings := _settings_of(vars(module).get(name)):
                found[paths[id(private.unwrapped(module))]] = settings
    return {"": own} if (own := _settings_of(model)) else found


def settings_at(path: str, parts: dict[str, Settings]) -> Settings:
    return next((parts[part] for part in parts if within(path, part)), next(iter(parts.values())))


def bare(model: Any) -> Any:
    """Without a wrapper that `torch.compile` put round all of it."""
    if isinstance(model, nn.Module):
        return private.submodules(model).get("_orig_mod", model)
    return getattr(model, _ORIGINAL) if _settings_of(model) else model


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
    if vars(module).get("_compiled_call_impl") is not None:
        yield called_through(module, None)
    if _settings_of(forward := vars(module).get("forward")):
        yield entry(vars(module), "forward", getattr(forward, _ORIGINAL))
    for name, child in private.submodules(module).items():
        if bare(child) is not child:
            yield entry(module._modules, name, bare(child))


def plain_call(module: nn.Module) -> Callable[..., Any]:
    call: Callable[..., Any] = module._call_impl
    return call


def called_through(module: nn.Module, function: Callable[..., Any] | None) -> AbstractContextManager[None]:
    """As `Module.compile` does it."""
    return entry(vars(module), "_compiled_call_impl", function)


def is_fake(value: object) -> bool:
    """A tensor with a shape and no values, as tracers make."""
    return isinstance(value, torch.Tensor) and bool(torch._subclasses.fake_tensor.is_fake(value))


def backend_of(settings: Settings) -> Callable[..., Any]:
    if settings.backend == "inductor":
        default: Any = torch._TorchCompileInductorWrapper
        return default(None, None, settings.dynamic)  # type: ignore[no-any-return]
    backend: Callable[..., Any] = torch._dynamo.lookup_backend(settings.backend)
    return backend


def own_recompile_count() -> dict[str, Any]:
    """Where torch can, our entries in a function's cache do not count against the user's limit."""
    return dict.fromkeys({"isolate_recompiles"} & inspect.signature(torch.compile).parameters.keys(), True)


def never_quietly_eager() -> AbstractContextManager[Any]:
    patch: AbstractContextManager[Any] = torch._dynamo.config.patch(
        cache_size_limit=_MOST_RECOMPILES,
        accumulated_cache_size_limit=_MOST_RECOMPILES,
        suppress_errors=False,
    )
    return patch


def is_compilers_error(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


@contextmanager
def forgotten_afterwards() -> Iterator[None]:
    """Drops what is compiled in here, and what is learned of sizes. `reset()` would drop the user's too."""
    cache_folder = os.environ.get(_CACHE_VARIABLE)
    with quiet():
        from torch._dynamo import convert_frame, eval_frame

    tracker: Any = convert_frame.input_codes
    profile: dict[Any, Any] = torch._dynamo.pgo.get_code_state() if hasattr(torch._dynamo, "pgo") else {}
    known, backends, sizes = len(tracker.seen), set(eval_frame.cached_backends), dict(profile)
    profile.clear()
    try:
        yield
    finally:
        for code in filter(None, (reference() for reference in tracker.seen[known:])):
            torch._C._dynamo.eval_frame.reset_code(code)
            tracker.seen_ids.discard(id(code))
        del tracker.seen[known:]
        for key in eval_frame.cached_backends.keys() - backends:
            del eval_frame.cached_backends[key]
        profile.clear()
        profile.update(sizes)
        if cache_folder is None:
            os.environ.pop(_CACHE_VARIABLE, None)
