"""A sampler for any function of the user's, which guards what the function can reach."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.rng.journal import Memory
from stillsame.backends.torch.rng.watch import Orders, Watch
from stillsame.backends.torch.rng.watcher import TorchRngWatcher
from stillsame.backends.torch.state import generators, reachable
from stillsame.backends.torch.state.snapshot import KeptValues, Snapshot
from stillsame.errors import UsageError, one_line
from stillsame.portable.reachable import closure_of

_DEEPEST_CALL = 3
_HOLDERS = (*reachable.CONTAINERS, *generators.GENERATORS, torch.Tensor, np.ndarray)
# Functions that seed everything tend to set these as well.
_SWITCHES = (
    (torch.backends.cudnn, "deterministic"),
    (torch.backends.cudnn, "benchmark"),
    (torch.backends.cudnn, "enabled"),
)


@contextmanager
def of_function(fn: Callable[[], object], seed: Callable[[int], object] | None) -> Iterator[TorchRngWatcher]:
    private.require_basics()
    roots = list(_behind(fn))
    snapshot, memory = Snapshot(roots), Memory(numpy=generators.all_of_numpy())
    values = KeptValues(snapshot)
    for generator in filter(generators.is_generator, reachable.everything(_behind(seed))):
        memory.keep(generator)
    found = (value for value in snapshot.objects if isinstance(value, nn.Module))
    modules = {str(number): module for number, module in enumerate(found)}

    def seed_with(number: int) -> None:
        try:
            # Watched only to learn which generators to put back.
            with Watch(Orders(), memory, {}, lambda event: None).active():
                (seed or generators.seed_all)(number)
        except Exception as error:
            raise UsageError(
                f"seed({number}) raised {one_line(error)}. Pass a function that takes one integer, "
                "or leave it out to seed Python, NumPy and torch."
            ) from error

    with ExitStack() as stack:
        stack.enter_context(_settings_kept())
        stack.enter_context(generators.kept())
        for restore in (values.restore, snapshot.restore, memory.restore):
            stack.callback(restore)
        stack.enter_context(values.watching())
        yield TorchRngWatcher(lambda: fn, seed_with, roots, modules, memory)


def _behind(value: Any, depth: int = 0) -> Iterator[object]:
    """What a function refers to, through the functions of its own module that it calls."""
    if isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        inner = [value.__self__, value.__func__]
    elif isinstance(value, FunctionType):
        named = (value.__globals__.get(name) for name in _names(value.__code__))
        inner = [
            *(v for v in named if not isinstance(v, FunctionType) or v.__globals__ is value.__globals__),
            *closure_of(value).values(),
            *(value.__defaults__ or ()),
        ]
    else:
        if isinstance(value, _HOLDERS) or reachable.is_plain_object(value):
            yield value
        return
    for item in inner if depth <= _DEEPEST_CALL else ():
        yield from _behind(item, depth + 1)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@contextmanager
def _settings_kept() -> Iterator[None]:
    environment = dict(os.environ)
    switches = [(holder, name, getattr(holder, name)) for holder, name in _SWITCHES]
    strict = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update({name: text for name, text in environment.items() if os.environ.get(name) != text})
        for holder, name, value in switches:
            if getattr(holder, name) != value:
                setattr(holder, name, value)
        if strict != (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ):
            torch.use_deterministic_algorithms(strict[0], warn_only=strict[1])
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)
