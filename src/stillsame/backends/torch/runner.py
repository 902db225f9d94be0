"""The runner of a PyTorch model or function, with every capability."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from stillsame.backends.torch import checkpoints, nested, private, training
from stillsame.backends.torch.arrays import dtype_name
from stillsame.backends.torch.backward import backward_of
from stillsame.backends.torch.branch import Branch, attempt, modes_of, set_mode, set_modes
from stillsame.backends.torch.devices import moves
from stillsame.backends.torch.environment import environment_for
from stillsame.backends.torch.quantised import bitsandbytes, quantisers_of
from stillsame.backends.torch.rng import watcher
from stillsame.backends.torch.run import calling, pipelines
from stillsame.backends.torch.run.running import run_once
from stillsame.backends.torch.run.sources import code_of
from stillsame.backends.torch.state import casting, device_maps, fresh, structure
from stillsame.backends.torch.state.attributes import take_model_state, transplant
from stillsame.backends.torch.state.reachable import named_modules, outermost_modules
from stillsame.backends.torch.state.snapshot import Snapshot, costly_storages, storage_keys
from stillsame.backends.torch.summary import outline_of
from stillsame.backends.torch.twin import emulate
from stillsame.core.capabilities import (
    BindsInputs,
    Copyable,
    DescribesEnvironment,
    Inspectable,
    Loaded,
    Movable,
    OnSecondDevice,
    Renamable,
    ReusesMemory,
    Saveable,
    Timed,
    Trainable,
)
from stillsame.core.capabilities.conversion import Converter, Convertible
from stillsame.core.capabilities.differentiation import Backward, Differentiable, Wanted
from stillsame.core.capabilities.emulation import Emulated, Emulates, Emulation
from stillsame.core.capabilities.pipelines import Preprocesses
from stillsame.core.capabilities.quantisation import MayBeQuantised, Quantisers
from stillsame.core.capabilities.rng import RngWatcher
from stillsame.core.capabilities.summary import Outline, Summarisable
from stillsame.core.run import Failure, Run
from stillsame.core.runner import NATIVE, Edits, Inputs, Plan, Runner, RunnerInfo
from stillsame.core.state import Attribute, ModelState
from stillsame.core.structure import ModelStructure, TensorFacts
from stillsame.core.values import Tree
from stillsame.errors import UsageError, needs_gradients, refusal_skips

# Unlike any seed that a user would pick, so that a new instance does not repeat the model's own draws.
BUILD_SEED = 0x5711_5A3E


@dataclass(frozen=True)
class TorchRunner(
    Branch,
    Inspectable,
    Renamable,
    BindsInputs,
    DescribesEnvironment,
    Timed,
    Trainable,
    Saveable,
    Copyable,
    Movable,
    Convertible,
    Differentiable,
    Emulates,
    Summarisable,
    ReusesMemory,
    MayBeQuantised,
    Preprocesses,
):
    """The steps that `Branch` does not take already."""

    @classmethod
    def of(cls, model: object, reset: Callable[[Any], object] | None) -> TorchRunner:
        return cls(model, reset)

    @property
    def dtype(self) -> str | None:
        return dtype_name(self.placement.dtype) if self.placement.dtype else None

    @cached_property
    def info(self) -> RunnerInfo:
        graph = isinstance(
            self.model, torch.jit.ScriptModule | torch.jit.ScriptFunction | torch.fx.GraphModule
        )
        return RunnerInfo(
            "torch",
            dtype=self.dtype,
            float64=True,
            layers=True,
            operators=True,
            editable=not graph,
            backward=True,
            exported=graph,
            train_mode=not graph,
            is_module=isinstance(self.model, nn.Module),
        )

    def outline(self, inputs: Inputs | None) -> Outline:
        return outline_of(self, inputs)

    def environment(self) -> dict[str, str]:
        return environment_for(self.model, self.placement.device)

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        if plan.precision == "float64" and (wide := self.in_float64(inputs)) is not self:
            return wide.run(inputs, plan)
        device = self.placement.device
        if plan.bounds is None and device is not None and device.type != "cpu":
            checked = replace(plan, bounds="check")
            if plan.layers or plan.precision != "native" or not self._may_be_compiled():
                plan = checked
            else:  # no mode sees inside compiled code, and an older torch gives it up for good under one
                with private.without_compilation():
                    eager = self._run(inputs, checked, gradients=plan.backward)
                if eager.failure and eager.failure.is_about_indices:
                    return eager
        run = self._run(inputs, plan, gradients=plan.backward)
        if run.failure and needs_gradients(run.failure.error):
            return self._run(inputs, plan, gradients=True)
        return run

    def _may_be_compiled(self) -> bool:
        if not private.compiler_is_loaded():
            return False
        with self.activated() as modules:
            held = [*outermost_modules(self.model).values(), *modules.values()]
            compiled = any(map(private.is_compiled, held)) or private.compiled_with(self.model) is not None
        return compiled or not private.MODES_KEEP_COMPILED_CODE

    @cached_property
    def _native_layers(self) -> set[type]:
        """The classes found to call an extension that takes no float64."""
        return set()

    def _run(self, inputs: Inputs, plan: Plan, *, gradients: bool) -> Run:
        known, kinds = len(self._native_layers), set(self._native_layers)
        run = first = self._run_with(inputs, plan, kinds, gradients=gradients)
        while len(kinds) > known and plan.edits == Edits():
            known, run = len(kinds), self._run_with(inputs, plan, kinds, gradients=gradients)
        if run.failure:
            return first
        self._native_layers.update(kinds)
        return run

    def _run_with(self, inputs: Inputs, plan: Plan, native_layers: set[type], *, gradients: bool) -> Run:
        dtype = self.placement.dtype
        with self.restoring() as active:
            for pair in plan.edits.attributes:
                transplant(pair, active.modules, self._taking)
            given, draws = self.prepare(inputs), torch.get_rng_state()
            run = run_once(
                self.model,
                active.modules,
                given,
                plan,
                dtype,
                gradients=gradients,
                native_layers=native_layers,
            )
            if self.stands_in_for and not run.failure and not torch.equal(draws, torch.get_rng_state()):
                why = f"{self.stands_in_for.type} has no float64, and the CPU draws different random numbers"
                run = replace(run, failure=Failure(why, None, None, None, []))
        return replace(run, changed_state=active.changed)

    def emulated(self, inputs: Inputs, emulation: Emulation) -> Emulated:
        return emulate(self, inputs, emulation)

    def model_state(self) -> ModelState:
        with self.activated() as modules:
            return replace(take_model_state(modules), code=partial(code_of, dict(modules)))

    def quantisers(self) -> Quantisers | None:
        return quantisers_of(self)

    def structure(self, optimizer: object = None) -> ModelStructure:
        with self.activated() as modules:
            return structure.take_structure(modules, optimizer)

    def still_optimised(self, tensors: list[TensorFacts]) -> list[bool]:
        return list(structure.held_by_an_optimizer([tensor.handle for tensor in tensors]))

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        mistake = calling.wrong_arguments(self.model, inputs, error)
        if mistake is None and rank:
            return calling.wrong_rank(self.model, inputs, error, lambda tried: not self.run(tried).failure)
        return mistake

    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        return calling.edited(self.model, inputs, values)

    def network_inputs(self, inputs: Inputs) -> Tree | None:
        seen: Tree = {}
        if not self.info.is_module and pipelines.is_raw(inputs):
            replace(self, model=pipelines.intercepted(self.model, pipelines.keeping(seen))).run(inputs)
        return seen or None

    def feeding(self, values: Tree) -> Runner:
        return replace(self, model=pipelines.intercepted(self.model, pipelines.putting_in(values)))

    def fitted_to(self, other: Runner) -> Runner:
        if not isinstance(other, TorchRunner) or other.placement == self.placement:
            return self
        return replace(self, inputs_made_for=other.placement)

    def renamed(self, names: Mapping[str, str]) -> Runner:
        return replace(self, names=names)

    def with_seed(self, seed: int) -> Runner:
        return replace(self, seed=seed)

    def frozen(self) -> Runner:
        return self.after(lambda model: None)

    def in_eval_mode(self) -> Runner:
        return self.after_adjusting(partial(set_mode, training=False)) if self.training else self

    def in_train_mode(self) -> Runner:
        return self if all(self.modes.values()) else self.after_adjusting(partial(set_mode, training=True))

    def after_mode_switch(self) -> Runner:
        modes = self.modes

        def switch(model: object) -> None:
            set_mode(model, training=not modes.get("", False))
            set_modes(model, modes)

        return self.after_adjusting(switch)

    def moved(self, how: Literal["device", "dtype"]) -> Runner:
        if how == "device":
            return self.after_moving(moves.there_and_back)
        device_maps.require_in_memory(self.model, "a cast")
        with self.activated() as modules:
            bitsandbytes.require_movable(modules.values())
        try:
            return self.after_moving(casting.through_wider_dtype_deferred)
        except casting.ValuesNeeded:
            return self.after_moving(casting.through_wider_dtype)

    def on_second_device(self) -> tuple[OnSecondDevice, bool]:
        from stillsame.backends.torch.devices.runners import second_device  # it builds on this class

        with self.activated() as modules:
            bitsandbytes.require_movable(modules.values())
        return second_device(self)

    def after_calls(self, inputs: Inputs, calls: int) -> Runner:
        @torch.no_grad()
        def call(model: object) -> None:
            for _ in range(calls):
                self.call(inputs)

        return self.after(call)

    @contextmanager
    def rng_watcher(self, inputs: Inputs, *, training: bool) -> Iterator[RngWatcher]:
        with self.restoring() as active:
            if any(mode != training for mode in modes_of(active.modules).values()):
                attempt(partial(set_mode, training=training), self.model)
            prepare = partial(self.prepare, inputs)
            with watcher.of_model(self.model, prepare, active.modules, active.snapshot.objects) as calls:
                yield calls

    def trained(self, inputs: Inputs, steps: int, *, train_mode: bool, gradients: bool) -> Runner:
        device_maps.require_in_memory(self.model, "training")
        modes = self.modes

        def train(model: nn.Module) -> None:
            set_mode(model, training=True)
            set_mode(model, training=train_mode)
            with training.differentiable(model.modules()):
                training.train(model, partial(self.call, inputs), steps, gradients=gradients)
            set_mode(model, training=True)  # as real training ends: caches of eval mode may hang on it
            set_modes(model, modes)

        return self.after(train)

    def disturbed(self, attributes: list[Attribute]) -> Runner:
        def disturb(model: object) -> None:
            held = take_model_state(named_modules(model)).attributes
            fresh.scramble_tensors(
                nested.tensors([held[attribute.path].handle for attribute in attributes]).values()
            )

        return self.after(disturb)

    def fresh(self, build: Callable[[], object] | None) -> tuple[Runner, bool]:
        if device_maps.is_offloaded(self.model):  # nothing is loaded into it, and another would not fit
            return self, False
        builder = replace(self, seed=BUILD_SEED)
        with builder.restoring() as active:
            given = None if build is None else fresh.built(build, self.placement, self.model)
            if given is not None and not fresh.same_weights(self.model, given):
                return self._other(given), True
            if (new := attempt(fresh.from_config, self.model)) is not None:
                own = costly_storages(Snapshot([new])) - storage_keys(active.snapshot)
                return replace(self._other(new), own_memory=own), True
        copied = self if given is None or given is self.model else self._other(given)
        return copied.after(fresh.scramble), False

    def _other(self, model: object) -> TorchRunner:
        other = TorchRunner(model, self.reset, seed=self.seed)
        return other if other.placement == self.placement else replace(other, inputs_made_for=self.placement)

    def save(self, how: str | Callable[[Any, Path], object], path: Path) -> Runner:
        if isinstance(how, str):
            if how != "pretrained":  # which alone reads offloaded weights
                device_maps.require_in_memory(self.model, "this format")
            return self.after_adjusting(lambda model: checkpoints.WRITERS[how](model, path))
        return self.after(lambda model: how(model, path))

    def load(self, file_format: str, path: Path, modes: dict[str, bool]) -> Loaded:
        with self.activated() as modules:
            bitsandbytes.require_loadable(modules.values())
        misfits: list[list[str]] = []

        def load(model: nn.Module) -> None:
            misfits.extend(checkpoints.LOADERS[file_format](model, path))
            set_modes(model, modes)

        return Loaded(self.after(load), *misfits)

    def reopen(self, how: str | Callable[[Path], object], path: Path) -> tuple[Runner, bool]:
        modes, opened = self.modes, []

        def reopen(model: object) -> None:
            opened.append(checkpoints.OPENERS[how](model, path) if isinstance(how, str) else how(path))
            if not callable(opened[0]):
                raise UsageError(
                    f"load(path) returned a {type(opened[0]).__name__}. It must return the model."
                )
            set_modes(opened[0], modes)

        # The user's code may load into the very model that it saved, so it gets a branch.
        builder = replace(self, seed=BUILD_SEED)
        if not isinstance(how, str):
            loaded_into = builder.after(reopen)
            if opened[0] is self.model:
                return loaded_into.with_seed(self.seed), False
        else:
            with builder.restoring():
                attempt(reopen, self.model)
        return self._other(opened[0]), True

    def deep_copies(self) -> tuple[Runner, Runner]:
        device_maps.require_in_memory(self.model, "a deep copy")
        with self.restoring(), refusal_skips("deepcopy"):
            copied = replace(self._other(copy.deepcopy(self.model)), original=self)
        return copied, replace(copied, scrambles_original=True)

    def converter(self) -> Converter:
        from stillsame.backends.torch.export import TorchConverter  # it builds on this class

        return TorchConverter(self)

    def backward(self, wanted: Wanted) -> Backward:
        device_maps.require_in_memory(self.model, "a backward pass")
        return backward_of(self, wanted, self.info, self.model_state())
