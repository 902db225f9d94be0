"""A model after `.to(another device)`, which takes the usual inputs and moves them itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch.branch import ActiveModel, attempt
from stillsame.backends.torch.devices import moves
from stillsame.backends.torch.devices.diagnosis import Kept, choices, diagnose, distributed
from stillsame.backends.torch.devices.operations import DEVICE
from stillsame.backends.torch.devices.simulation import Simulation
from stillsame.backends.torch.devices.tags import ON_DEVICE, Tag, Tags, assignment, held_tensors, left_behind
from stillsame.backends.torch.private import without_modes, without_tf32
from stillsame.backends.torch.runner import TorchRunner
from stillsame.backends.torch.state.placement import has_float64
from stillsame.backends.torch.state.reachable import named_modules
from stillsame.backends.torch.state.snapshot import Snapshot, storage_keys
from stillsame.core.capabilities import OnSecondDevice
from stillsame.core.run import Failure, Run
from stillsame.core.runner import NATIVE, Inputs, Plan
from stillsame.core.structure import Diagnosis, Origin, Stray
from stillsame.errors import StepFailed

Work = Callable[[Any], object]

_KEPT_INPUT = Tag(origins=(Origin("input", "", None, None, "input"),))


def second_device(runner: TorchRunner) -> tuple[OnSecondDevice, bool]:
    """The model on another device, and whether that device is real."""
    with runner.activated():
        moves.home_of(runner.model)
        device = moves.real_device_for(runner.model)
    return (_simulated(runner, ()), False) if device is None else (_real(runner, device, ()), True)


def _fields(runner: TorchRunner) -> dict[str, Any]:
    return {item.name: getattr(runner, item.name) for item in fields(TorchRunner)}


@dataclass(frozen=True, kw_only=True)
class _Moved(TorchRunner, OnSecondDevice):
    home: TorchRunner
    steps: tuple[Work, ...]
    """What was done to the model after the move, such as a change of mode."""
    kept: Kept = frozenset()

    def _without_new_tensors(
        self, work: Work, undone: AbstractContextManager[ActiveModel]
    ) -> Snapshot | None:
        """Work that leaves every tensor as it is, as most changes of mode do, needs no second move."""
        with undone as active:
            with without_modes():
                before = storage_keys(active.snapshot)
            attempt(work, self.model)
            with without_modes():
                branch = Snapshot(self._roots())
                untouched = storage_keys(branch) == before
        return branch if untouched and not active.wrote else None


@dataclass(frozen=True, kw_only=True)
class Simulated(_Moved):
    tags: Tags
    simulation: Simulation | None = None

    def after_adjusting(self, work: Work) -> Simulated:
        try:
            if branch := self._without_new_tensors(work, self.restoring()):
                return replace(self, branch=branch, steps=(*self.steps, work), own_memory=frozenset())
        except StepFailed:  # see `after`
            if branch := self._without_new_tensors(work, TorchRunner.restoring(self)):
                home = self.home.after_adjusting(work)
                return replace(self, branch=branch, home=home, own_memory=frozenset())
        return self.after(work)

    def after(self, work: Work) -> Simulated:
        # Made anew: a branch copies tensors, and would lose their tags.
        try:
            return _simulated(self.home, (*self.steps, work))
        except StepFailed:
            # The work may ask the CUDA runtime, to pick kernels for one, so it comes before the move.
            return _simulated(self.home.after_adjusting(work), self.steps)

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        def run_with(kept: Kept) -> Run:
            return self._run_in(Simulation(Tags(self.tags)), kept, inputs, plan)

        return _first_that_works(run_with, inputs)

    def _run_in(self, simulation: Simulation, kept: Kept, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        return TorchRunner.run(replace(self, simulation=simulation, kept=kept), inputs, plan)

    @contextmanager
    def restoring(self) -> Iterator[ActiveModel]:
        with (
            super().restoring() as active,
            (self.simulation or Simulation(Tags(self.tags))).active(active.modules),
        ):
            yield active

    def prepare(self, inputs: Inputs) -> Inputs:
        def send(tensor: torch.Tensor, stays: bool) -> torch.Tensor:
            if self.simulation is not None:
                self.simulation.tags.set(tensor, _KEPT_INPUT if stays else ON_DEVICE)
            return tensor

        given = super().prepare(inputs)
        with without_modes():
            return distributed(given, self.kept, send)

    def diagnosis(self, inputs: Inputs) -> Diagnosis:
        def failure_in(simulation: Simulation, kept: Kept) -> Failure | None:
            return self._run_in(simulation, kept, inputs).failure

        with self.activated() as modules:
            if any(isinstance(module, torch.jit.ScriptModule) for module in modules.values()):
                return Diagnosis(unseen="the model holds TorchScript, which runs outside Python")
        found = diagnose(failure_in, self.tags, inputs)
        return replace(found, strays=[_with_source(stray, modules) for stray in found.strays])


def _with_source(stray: Stray, modules: dict[str, nn.Module]) -> Stray:
    if stray.origin.nature != "left":
        return stray
    return replace(stray, origin=replace(stray.origin, source=assignment(stray.origin, modules)))


def _simulated(home: TorchRunner, steps: tuple[Work, ...]) -> Simulated:
    tags = Tags()

    def move(model: nn.Module) -> None:
        nonlocal tags
        tags = moves.tags_at_home(model)
        with Simulation(tags).active(named_modules(model)):
            model.to(DEVICE)
            for step in steps:
                step(model)
        modules = named_modules(model)
        for path, tensor in reversed(list(held_tensors(modules))):  # so that the first name stays
            if tags.get(tensor) != ON_DEVICE:
                tags.set(tensor, Tag(origins=(left_behind(path, modules),)))

    moved = home.after_moving(move)
    return Simulated(**_fields(moved), home=home, steps=steps, tags=tags)


@dataclass(frozen=True, kw_only=True)
class Real(_Moved):
    device: torch.device

    def after_adjusting(self, work: Work) -> Real:
        if branch := self._without_new_tensors(work, self.restoring()):
            return replace(self, branch=branch, steps=(*self.steps, work), own_memory=frozenset())
        return self.after(work)

    def after(self, work: Work) -> Real:
        return _real(self.home, self.device, (*self.steps, work))

    def _at_home(self) -> TorchRunner:
        return replace(self.home, seed=self.seed).after(lambda model: [step(model) for step in self.steps])

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        if plan.precision == "float64" and not has_float64(self.device):
            return self._at_home().run(inputs, plan)
        with without_tf32():
            return _first_that_works(
                lambda kept: TorchRunner.run(replace(self, kept=kept), inputs, plan), inputs
            )

    def prepare(self, inputs: Inputs) -> Inputs:
        def send(tensor: torch.Tensor, stays: bool) -> torch.Tensor:
            return tensor if stays else tensor.to(self.device)

        return distributed(super().prepare(inputs), self.kept, send)

    def diagnosis(self, inputs: Inputs) -> Diagnosis:
        """A real device says only that it failed. The simulation knows where each tensor came from."""
        if self.home.placement.device not in (None, moves.CPU):
            return Diagnosis()
        return _simulated(self.home, self.steps).diagnosis(inputs)


def _real(home: TorchRunner, device: torch.device, steps: tuple[Work, ...]) -> Real:
    def move(model: nn.Module) -> None:
        model.to(device)
        for step in steps:
            step(model)

    return Real(**_fields(home.after_moving(move)), home=home, steps=steps, device=device)


def _first_that_works(run_with: Callable[[Kept], Run], inputs: Inputs) -> Run:
    runs = map(run_with, choices(inputs))
    first = next(runs)
    return first if first.failure is None else next((run for run in runs if run.failure is None), first)
