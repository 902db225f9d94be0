"""Watches any function of the user's, here or in a new interpreter, and guards what it can reach."""

from __future__ import annotations

import functools
import importlib.util
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing import spawn
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from stillsame.backends.remote import same_environment
from stillsame.backends.torch import private
from stillsame.backends.torch.rng.event_log import GeneratorMemory
from stillsame.backends.torch.rng.watch import WatchedCall, WatchOptions
from stillsame.backends.torch.rng.watcher import TorchRngWatcher
from stillsame.backends.torch.state import generators, reachable
from stillsame.backends.torch.state.snapshot import KeptValues, Snapshot
from stillsame.core.capabilities.rng import RngPlan, RngSample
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

_REMEDY = "Define it at the top level of a file, or leave out processes=."


@contextmanager
def of_function(fn: Callable[[], object], seed: Callable[[int], object] | None) -> Iterator[TorchRngWatcher]:
    private.require_basics()
    roots = list(_behind(fn))
    snapshot, memory = Snapshot(roots), GeneratorMemory(numpy=generators.all_of_numpy())
    values = KeptValues(snapshot)
    for generator in filter(generators.is_generator, reachable.everything(_behind(seed))):
        memory.keep(generator)
    found = (value for value in snapshot.objects if isinstance(value, nn.Module))
    modules = {str(number): module for number, module in enumerate(found)}

    def seed_with(number: int) -> None:
        try:
            # Watched only to learn which generators to put back.
            with WatchedCall(WatchOptions(), memory, {}, lambda event: None).active():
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


@dataclass(frozen=True)
class PickledFunction:
    """What a new process needs to find the functions. They are unpickled only once it can."""

    functions: bytes
    path: list[str]
    arguments: list[str]
    main: dict[str, str]
    files: dict[str, str]
    """By module name. A test runner may load a module that no import would find."""

    @classmethod
    def of(cls, fn: Callable[[], object], seed: Callable[[int], object] | None) -> PickledFunction:
        if same_environment.is_serving():
            raise UsageError(
                "reproducible(processes=...) is called while a new process imports your file. "
                'Put the call under `if __name__ == "__main__":`.'
            )
        for name, function in (("fn", fn), ("seed", seed)):
            try:
                pickle.dumps(function)
            except Exception as error:  # pickling runs the user's code
                raise UsageError(
                    f"{name} cannot be sent to a new process ({one_line(error, 150)}). {_REMEDY}"
                ) from None
        functions = pickle.dumps((fn, seed))
        homes = {getattr(getattr(f, "func", f), "__module__", "") for f in (fn, seed)} - {"__main__"}
        files = {home: file for home in homes if (file := getattr(sys.modules.get(home), "__file__", None))}
        return cls(
            functions, list(sys.path), list(sys.argv), _main() if b"__main__" in functions else {}, files
        )

    def run(self, take: RngPlan, hash_seed: int) -> RngSample:
        return cast(
            RngSample, same_environment.once(partial(_sample, self, take), {"PYTHONHASHSEED": str(hash_seed)})
        )


def _main() -> dict[str, str]:
    main = sys.modules["__main__"]
    if name := getattr(getattr(main, "__spec__", None), "name", None):
        return {"init_main_from_name": name}
    if (file := getattr(main, "__file__", None)) and Path(file).is_file():
        return {"init_main_from_path": str(Path(file).resolve())}
    raise UsageError(f"a new process cannot import what was defined at a prompt or in a notebook. {_REMEDY}")


def _sample(pickled: PickledFunction, take: RngPlan) -> RngSample:
    settings: dict[str, Any] = {"sys_path": pickled.path, "sys_argv": pickled.arguments, **pickled.main}
    spawn.prepare(settings)
    for name, file in pickled.files.items():
        _load(name, file)
    with of_function(*pickle.loads(pickled.functions)) as rng_watcher:
        return rng_watcher.sample(take)


def _load(name: str, file: str) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError:
        spec = importlib.util.spec_from_file_location(name, file)
        if spec is None or spec.loader is None:
            raise
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
        # Unpickling imports the top package first, and that may not exist either.
        sys.modules.setdefault(name.partition(".")[0], sys.modules[name])
