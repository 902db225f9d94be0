"""A PyTorch model in one state.

A state other than the user's own is a branch: a snapshot of the same module objects holding other
tensors and settings. Every step puts its branch on, works, and puts the user's state back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import nn

from stillsame.backends.torch import nested
from stillsame.backends.torch.run import calling
from stillsame.backends.torch.run.stopwatch import time_call
from stillsame.backends.torch.state import external
from stillsame.backends.torch.state.fresh import scramble
from stillsame.backends.torch.state.generators import seeded
from stillsame.backends.torch.state.isolation import isolate, isolate_native_objects, move_to_cpu
from stillsame.backends.torch.state.placement import Placement, has_float64
from stillsame.backends.torch.state.reachable import named_modules
from stillsame.backends.torch.state.snapshot import (
    KeptValues,
    Snapshot,
    costly_storages,
    restored,
    storage_keys,
)
from stillsame.core.interrupts import uninterrupted
from stillsame.core.runner import Inputs
from stillsame.core.values import within
from stillsame.errors import (
    NotApplicable,
    StepFailed,
    UsageError,
    one_line,
    raise_if_out_of_resources,
    users_mistake,
)

T = TypeVar("T")
B = TypeVar("B", bound="Branch")

# Unwound as the innermost step ends.
_STEP: ContextVar[ExitStack] = ContextVar("step")


@dataclass
class ActiveModel:
    modules: dict[str, nn.Module]
    snapshot: Snapshot
    changed: bool = False
    wrote: bool = False
    """The change was to the values inside a tensor."""


@dataclass(frozen=True)
class Branch:
    model: Any
    reset: Callable[[Any], object] | None = None
    branch: Snapshot | None = None
    seed: int = 0
    inputs_made_for: Placement | None = None
    original: Branch | None = None
    """What this model was copied from. It is guarded too, since a copy may still reach into it."""
    scrambles_original: bool = False
    names: Mapping[str, str] | None = None
    own_memory: frozenset[int | None] = frozenset()
    """The keys of large parameters' memory that no other state of any model holds."""
    disposable: bool = False
    """Its holder drops it after the next step, which may therefore work in `own_memory`."""
    external_values: tuple[external.ExternalValues, ...] = ()
    """The part of the branch that its snapshot does not reach."""
    stands_in_for: torch.device | None = None
    """It is on the CPU because this device, which the model and its inputs are on, has no float64."""

    def _roots(self) -> list[object]:
        return [self.model, *named_modules(self.model).values(), *self._wrapping()]

    def _wrapping(self) -> list[object]:
        """Further objects whose state a call changes."""
        return []

    def _modules(self) -> dict[str, nn.Module]:
        modules = named_modules(self.model)
        if not self.names:
            return modules
        kept, mapped = {}, {}
        for path, module in modules.items():
            if old := max((old for old in self.names if within(path, old)), key=len, default=None):
                mapped[self.names[old] + path[len(old) :]] = module
            else:
                kept[path] = module
        return {**kept, **mapped}

    @contextmanager
    def activated(self) -> Iterator[dict[str, nn.Module]]:
        """The model in this state, to be looked at but not changed."""
        if self.branch is None:
            yield self._modules()
            return
        found = self.branch.retaken()
        try:
            with external.values_restored(held.tensor for held in self.external_values):
                self.branch.restore()
                external.put_in(self.external_values)
                yield self._modules()
        finally:
            found.restore()

    @contextmanager
    def restoring(self) -> Iterator[ActiveModel]:
        """The model in this state, with all that happens to it and to the generators undone after."""
        with self._surroundings() as modules:
            active = ActiveModel(modules, Snapshot([self.model, *modules.values(), *self._wrapping()]))
            values = KeptValues(active.snapshot)
            try:
                with values.watching():
                    yield active
            finally:
                rebound, active.wrote = active.snapshot.restore(), values.restore()
                active.changed = rebound or active.wrote

    def for_one_step(self: B) -> B:
        return replace(self, disposable=True) if self.own_memory else self

    def after(self: B, work: Callable[[Any], object]) -> B:
        """The branch that `work` leads to."""
        reused = self.own_memory if self.disposable else frozenset()
        with self._surroundings(), restored(self._roots()) as found:
            attempt(isolate, found, reused)
            with external.values_restored(tensors := self._external_tensors()):
                attempt(work, self.model)
                made = self._as_it_is_now(storage_keys(found) - reused)
                return replace(made, external_values=external.values_of(tensors))

    def _external_tensors(self) -> list[torch.Tensor]:
        found = external.external_tensors(self.model, named_modules(self.model).values())
        tensors = [*found.values(), *(held.tensor for held in self.external_values)]
        return list({(t.data_ptr(), t.shape, t.stride()): t for t in tensors}.values())

    def after_moving(self: B, work: Callable[[Any], object]) -> B:
        """Likewise, for work that gives parameters new memory, so that they need no copy first."""
        with self._surroundings(), restored(self._roots()) as found:
            if not self._wrapping() and (shared := costly_storages(found)):
                held = storage_keys(found)
                attempt(isolate, found, shared)
                with KeptValues(found).restored() as values:
                    attempt(work, self.model)
                if not values.changed:
                    return self._as_it_is_now(held)
        return self.after(work)

    def in_float64(self: B, inputs: Inputs) -> B:
        """The branch that can be widened: this one, or a copy on the CPU."""
        given = (tensor.device for tensor in nested.tensors((inputs.args, inputs.kwargs)).values())
        device = self.placement.device or next((d for d in given if d.type != "cpu"), None)
        if device is None or self.stands_in_for or has_float64(device):
            return self
        return replace(self, branch=self._on_cpu, stands_in_for=device, own_memory=frozenset())

    @cached_property
    def _on_cpu(self) -> Snapshot:
        with self._surroundings(), restored(self._roots()) as found:
            attempt(move_to_cpu, found)
            return Snapshot(self._roots())

    def _as_it_is_now(self: B, held_by_others: frozenset[int | None]) -> B:
        branch = Snapshot(self._roots())
        own = costly_storages(branch) - held_by_others
        return replace(self, branch=branch, own_memory=own, disposable=False)

    def after_adjusting(self: B, work: Callable[[Any], object]) -> B:
        """Likewise, for work that rarely writes into a tensor. Unless it does, no tensor is copied."""
        with self.restoring() as active:
            attempt(work, self.model)
            branch = Snapshot(self._roots())
        if active.wrote:
            return self.after(work)
        return replace(self, branch=branch, own_memory=frozenset()) if active.changed else self

    @contextmanager
    def _surroundings(self) -> Iterator[dict[str, nn.Module]]:
        with ExitStack() as stack:
            if self.original is not None:
                original = stack.enter_context(self.original.restoring())
                if self.scrambles_original:
                    isolate_native_objects(original.snapshot)  # training cannot write into these
                    stack.enter_context(external.values_restored(self.original._external_tensors()))
                    scramble(self.original.model)
            stack.enter_context(torch.inference_mode(False))
            # Inside the caller's autocast block, it would answer with casts of weights that have changed.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            stack.enter_context(seeded(self.seed))
            modules = stack.enter_context(self.activated())
            stack.enter_context(_as_current_step(stack))
            yield modules

    @cached_property
    def placement(self) -> Placement:
        with self.activated() as modules:
            return Placement.of(modules.values())

    @cached_property
    def modes(self) -> dict[str, bool]:
        with self.activated() as modules:
            return modes_of(modules)

    def _taking(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.cpu() if self.stands_in_for else tensor
        return self.placement.taking(tensor, self.inputs_made_for) if self.inputs_made_for else tensor

    def prepare(self, inputs: Inputs) -> Inputs:
        """Inside `restoring`: reset the model, and give it inputs of its own."""
        if self.reset is not None:
            with users_mistake("reset(model)", "Fix it, or do not pass it."):
                self.reset(self.model)
        if given := calling.modules_among(inputs):
            own = set(map(id, named_modules(self.model).values()))
            _put_back_after_step([module for module in given if id(module) not in own])
        return calling.copied(inputs, self._taking)

    def call(self, inputs: Inputs) -> Any:
        """Inside `restoring`: one plain call."""
        given = self.prepare(inputs)
        return self.model(*given.args, **given.kwargs)

    def seconds(self, inputs: Inputs, *, layers: bool = False) -> dict[str, float]:
        # Not `restoring`: watching for writes would slow every operator.
        with self._surroundings() as modules, restored(self._roots()):
            given = self.prepare(inputs)
            call = partial(self.model, *given.args, **given.kwargs)
            return attempt(lambda: time_call(call, modules, layers=layers))


@contextmanager
def _as_current_step(stack: ExitStack) -> Iterator[None]:
    token = _STEP.set(stack)
    try:
        yield
    finally:
        _STEP.reset(token)


@uninterrupted
def _put_back_after_step(modules: list[nn.Module]) -> None:
    if (step := _STEP.get(None)) is not None:
        step.callback(KeptValues(step.enter_context(restored(modules))).restore)


def attempt(work: Callable[..., T], *arguments: object) -> T:
    try:
        return work(*arguments)
    except (UsageError, NotApplicable):
        raise
    except Exception as error:
        raise_if_out_of_resources(error)
        raise StepFailed(one_line(error)) from error


def modes_of(modules: dict[str, nn.Module]) -> dict[str, bool]:
    return {path: getattr(module, "training", False) for path, module in modules.items()}


def set_modes(model: object, modes: dict[str, bool]) -> None:
    """Through `train()`, as a user would: a module may act on the change."""
    for path, module in named_modules(model).items():
        wanted = modes.get(path, modes.get("", False))
        if getattr(module, "training", wanted) != wanted:
            module.train(wanted)


def set_mode(model: object, *, training: bool) -> None:
    """`model.train()` or `model.eval()`, with whatever the model makes of that."""
    if isinstance(model, nn.Module):
        model.train(training)
    else:
        set_modes(model, {"": training})
