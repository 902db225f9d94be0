"""A PyTorch model in one state.

A state other than the user's own is a branch: a snapshot of the same module objects holding other
tensors and settings. Every step puts its branch on, works, and puts the user's state back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from stillsame.backends.protocol import NATIVE, Inputs, Loaded, NotApplicable, Plan, StepFailed, Subject
from stillsame.backends.torch import calling, fresh
from stillsame.backends.torch.arrays import dtype_name
from stillsame.backends.torch.census import take_census, transplant
from stillsame.backends.torch.checkpoints import FORMATS
from stillsame.backends.torch.generators import seeded
from stillsame.backends.torch.isolation import isolate
from stillsame.backends.torch.placement import Placement, through_wider_dtype
from stillsame.backends.torch.reachable import named_modules
from stillsame.backends.torch.running import run_once
from stillsame.backends.torch.snapshot import KeptValues, Snapshot, restored
from stillsame.errors import UsageError, one_line
from stillsame.trace.run import Run
from stillsame.trace.state import Census

T = TypeVar("T")

# Unlike any seed that a user would pick, so that a new instance does not repeat the model's own draws.
_BUILD_SEED = 0x5711_5A3E


@dataclass
class Visit:
    modules: dict[str, nn.Module]
    snapshot: Snapshot
    changed: bool = False


@dataclass(frozen=True)
class TorchSubject:
    model: Any
    reset: Callable[[Any], object] | None = None
    branch: Snapshot | None = None
    seed: int = 0
    inputs_made_for: Placement | None = None

    @classmethod
    def of(cls, model: object, reset: Callable[[Any], object] | None) -> TorchSubject:
        return cls(model, reset)

    def _roots(self) -> list[object]:
        return [self.model, *named_modules(self.model).values()]

    @contextmanager
    def worn(self) -> Iterator[dict[str, nn.Module]]:
        """The model in this state, to be looked at but not changed."""
        if self.branch is None:
            yield named_modules(self.model)
            return
        with restored(self._roots()):
            self.branch.restore()
            yield named_modules(self.model)

    @contextmanager
    def visit(self) -> Iterator[Visit]:
        """The model in this state, with all that happens to it and to the generators undone after."""
        with torch.inference_mode(False), seeded(self.seed), self.worn() as modules:
            visit = Visit(modules, Snapshot([self.model, *modules.values()]))
            values = KeptValues(visit.snapshot)
            try:
                with values.watching():
                    yield visit
            finally:
                visit.changed = visit.snapshot.restore() | values.restore()

    def _step(self, work: Callable[[Any], T]) -> T:
        with self.visit():
            return _attempt(work, self.model)

    def after(self, work: Callable[[Any], object]) -> TorchSubject:
        """The branch that `work` leads to."""
        with torch.inference_mode(False), seeded(self.seed), self.worn(), restored(self._roots()) as found:
            _attempt(isolate, found)
            _attempt(work, self.model)
            return replace(self, branch=Snapshot(self._roots()))

    @cached_property
    def placement(self) -> Placement:
        with self.worn() as modules:
            return Placement.of(modules.values())

    @cached_property
    def _modes(self) -> dict[str, bool]:
        with self.worn() as modules:
            return {path: getattr(module, "training", False) for path, module in modules.items()}

    @property
    def dtype(self) -> str | None:
        return dtype_name(self.placement.dtype) if self.placement.dtype else None

    @property
    def training(self) -> bool:
        return any(self._modes.values())

    def _taking(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.placement.taking(tensor, self.inputs_made_for) if self.inputs_made_for else tensor

    def prepare(self, inputs: Inputs) -> Inputs:
        if self.reset is not None:
            try:
                self.reset(self.model)
            except Exception as error:
                raise UsageError(
                    f"reset(model) raised {one_line(error)}. Mend it, or leave it out."
                ) from error
        return calling.copied(inputs, self._taking)

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        run = self._run(inputs, plan, gradients=False)
        if run.failure and "require grad" in run.failure.error:  # it differentiates inside its forward
            return self._run(inputs, plan, gradients=True)
        return run

    def _run(self, inputs: Inputs, plan: Plan, *, gradients: bool) -> Run:
        dtype = self.placement.dtype
        with self.visit() as visit:
            for pair in plan.edits.slots:
                transplant(pair, visit.modules, self._taking)
            run = run_once(self.model, visit.modules, self.prepare(inputs), plan, dtype, gradients=gradients)
        return replace(run, changed_state=visit.changed)

    def census(self) -> Census:
        with self.worn() as modules:
            return take_census(modules)

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        mistake = calling.wrong_arguments(self.model, inputs, error)
        if mistake is None and rank:
            return calling.wrong_rank(
                self.model, inputs, error, lambda tried: self.run(tried).failure is None
            )
        return mistake

    def fitted_to(self, other: Subject) -> Subject:
        if not isinstance(other, TorchSubject) or other.placement == self.placement:
            return self
        return replace(self, inputs_made_for=other.placement)

    def with_seed(self, seed: int) -> Subject:
        return replace(self, seed=seed)

    def in_eval_mode(self) -> Subject:
        return self.after(lambda model: _set_modes(model, {})) if self.training else self

    def in_train_mode(self) -> Subject:
        return self if all(self._modes.values()) else self.after(lambda model: _set_modes(model, {"": True}))

    def moved(self, how: Literal["device", "dtype"]) -> Subject:
        from stillsame.backends.torch import devices  # it builds on this class

        return self.after(devices.there_and_back if how == "device" else through_wider_dtype)

    def on_second_device(self) -> tuple[Subject, bool]:
        from stillsame.backends.torch import devices

        return devices.second_device(self)

    def after_calls(self, inputs: Inputs, calls: int) -> Subject:
        def call(model: Any) -> None:
            for _ in range(calls):
                given = self.prepare(inputs)
                with torch.no_grad():
                    model(*given.args, **given.kwargs)

        return self.after(call)

    def initialised(self, inputs: Inputs) -> Subject:
        with self.worn() as modules:
            lazy = any(
                nn.parameter.is_lazy(t)
                for m in modules.values()
                for t in (*m.parameters(False), *m.buffers(False))
            )
        return self.after_calls(inputs, 1) if lazy else self

    @property
    def is_module(self) -> bool:
        return isinstance(self.model, nn.Module)

    def fresh(self, build: Callable[[], object] | None) -> tuple[Subject, bool]:
        builder = replace(self, seed=_BUILD_SEED)
        with builder.visit():
            given = None if build is None else _built(build, self.placement)
            new = given
            if given is None or fresh.same_weights(self.model, given):
                new = _attempt(fresh.from_config, self.model)
        if new is not None:
            return TorchSubject(new, self.reset).fitted_to(self), True
        stand_in = (
            builder if given is None or given is self.model else replace(builder, model=given, branch=None)
        )
        return stand_in.after(fresh.scramble).with_seed(self.seed), False

    def save(self, file_format: str, path: Path) -> None:
        self._step(lambda model: FORMATS[file_format].write(model, path))

    def load(self, file_format: str, path: Path, *, modes_of: Subject) -> Loaded:
        assert isinstance(modes_of, TorchSubject)
        modes, missing, unexpected = modes_of._modes, [], []

        def load(model: nn.Module) -> None:
            keys = model.load_state_dict(FORMATS[file_format].read(path), strict=False)
            missing.extend(keys.missing_keys)
            unexpected.extend(keys.unexpected_keys)
            _set_modes(model, modes)

        return Loaded(self.after(load), missing, unexpected)


def _attempt(work: Callable[[Any], T], argument: object) -> T:
    try:
        return work(argument)
    except (UsageError, NotApplicable):
        raise
    except Exception as error:
        raise StepFailed(one_line(error)) from error


def _built(build: Callable[[], object], placement: Placement) -> nn.Module:
    try:
        model = build()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"fresh() raised {one_line(error)}. It must build a model with no arguments."
        ) from error
    if not isinstance(model, nn.Module):
        raise UsageError(f"fresh() returned a {type(model).__name__}. It must return a new torch.nn.Module.")
    elsewhere = placement.device not in (None, Placement.of(model.modules()).device)
    return model.to(placement.device) if elsewhere else model


def _set_modes(model: object, modes: dict[str, bool]) -> None:
    """Through `train()`, as a user would: a module may act on the change. Eval is the default."""
    for path, module in named_modules(model).items():
        wanted = modes.get(path, modes.get("", False))
        if getattr(module, "training", wanted) != wanted:
            module.train(wanted)
