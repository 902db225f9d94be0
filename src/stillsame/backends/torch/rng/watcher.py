"""Calls a function or a model again and again, as a program would, and puts everything back at the end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.arrays import Copier
from stillsame.backends.torch.rng.compilations import counted
from stillsame.backends.torch.rng.event_log import GeneratorMemory
from stillsame.backends.torch.rng.patches import read_clocks
from stillsame.backends.torch.rng.watch import WatchedCall, WatchOptions, WorkerWatches
from stillsame.backends.torch.state import generators
from stillsame.backends.torch.state.snapshot import KeptValues, Snapshot
from stillsame.core.capabilities.rng import Event, Recompilation, RngPlan, RngSample
from stillsame.core.runner import Inputs
from stillsame.errors import StepFailed, UsageError, needs_gradients, one_line, raise_if_out_of_resources

Call = Callable[[], object]


class TorchRngWatcher:
    """`prepare` gives each call. What it does itself, such as the user's `reset`, is not watched."""

    def __init__(
        self,
        prepare: Callable[[], Call],
        seed: Callable[[int], object],
        roots: Iterable[object],
        modules: Mapping[str, nn.Module],
        memory: GeneratorMemory,
    ) -> None:
        if private.compiler_is_loaded():
            private.COMPILED_CALLS.require()
        self._prepare, self._seed, self._roots = prepare, seed, list(roots)
        self._modules, self._memory = modules, memory
        self._paths = {id(module): path for path, module in modules.items()}
        self._clock_starts = read_clocks()
        self._salt = 0, 0
        self._mark: tuple[Snapshot, KeptValues] | None = None
        self._compiled: dict[int, CodeType] = {}

    def mark(self) -> None:
        state = [value for value in Snapshot(self._roots).objects if not generators.is_generator(value)]
        snapshot = Snapshot(state, deep=False)
        self._mark = snapshot, KeptValues(snapshot)

    def sample(self, take: RngPlan) -> RngSample:
        if take.rewind and self._mark:
            for part in self._mark:
                part.restore()
        self._salt = (self._salt[0], self._salt[1] + 1) if take.seed is None else (take.seed, 0)
        with ExitStack() as stack:
            stack.enter_context(self._mark[1].watching() if self._mark else nullcontext())
            if take.seed is not None:
                self._seed(take.seed)
            if take.deterministic:
                stack.enter_context(_deterministic())
            if take.eval_mode:
                stack.enter_context(_in_eval_mode(self._modules.values()))
            call = self._prepare()
            return self._watched(call, take) if take.watch else RngSample(Copier().tree(_attempted(call)))

    def _watched(self, call: Call, take: RngPlan) -> RngSample:
        events: list[Event] = []
        options = WatchOptions(take.steered, self._salt, self._clock_starts, take.steps)
        workers = WorkerWatches(options, self._memory, self._paths)
        watch = WatchedCall(options, self._memory, self._paths, events.append, on_start=workers.starting)
        try:
            with watch.active():
                result = _attempted(call)
        finally:
            events += workers.finish()
        self._compiled |= watch.compiled
        blind = None
        if workers.unwatched:
            blind = "it starts a process whose class has a run() of its own, and that cannot be watched"
        elif watch.polling.exhausted:
            blind = "the run is too long for NumPy's generators to be watched to its end; shorten it"
        steps = watch.steps.found if watch.steps else []
        return RngSample(
            Copier().tree(result), events, watch.dropouts.found, steps, bool(watch.compiled), blind
        )

    def compilations(self, calls: int) -> list[list[Recompilation]]:
        return counted(lambda: _attempted(self._prepare()), calls, self._compiled.values(), self._modules)


def _attempted(call: Call) -> object:
    try:
        result = call()
        return list(result) if isinstance(result, Iterator) else result
    except UsageError:
        raise
    except Exception as error:
        raise_if_out_of_resources(error)
        raise StepFailed(one_line(error)) from error


@contextmanager
def of_model(
    model: Callable[..., object],
    prepare: Callable[[], Inputs],
    modules: Mapping[str, nn.Module],
    held: list[Any],
) -> Iterator[TorchRngWatcher]:
    """The caller puts the model back. `held` is every object behind it."""

    def call(given: Inputs) -> object:
        try:
            with torch.no_grad():
                return model(*given.args, **given.kwargs)
        except RuntimeError as error:
            if not needs_gradients(error):
                raise
        given = prepare()
        with torch.enable_grad():  # it differentiates inside its forward
            return model(*given.args, **given.kwargs)

    roots = [model, *modules.values()]
    memory = GeneratorMemory(
        numpy=[value for value in held if isinstance(value, generators.NUMPY_GENERATORS)]
    )
    try:
        yield TorchRngWatcher(lambda: partial(call, prepare()), generators.seed_all, roots, modules, memory)
    finally:
        memory.restore()


@contextmanager
def _deterministic() -> Iterator[None]:
    was = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    threads = torch.get_num_threads()
    try:
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.set_num_threads(1)
        yield
    finally:
        torch.use_deterministic_algorithms(was[0], warn_only=was[1])
        torch.set_num_threads(threads)


@contextmanager
def _in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """By the flag alone, so that it can be undone: an overridden `train()` may do much more."""
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
