"""What a runner may offer beyond `run`. A back end inherits the classes that it can honour.

A step gives another runner and leaves the first alone. `needs` skips a check on a runner that lacks a
capability. The functions at the end serve any runner: one that keeps no state is its own next state.
"""

from __future__ import annotations

import platform
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from stillsame.core.capabilities.rng import RngWatcher
from stillsame.core.runner import Inputs, Runner
from stillsame.core.state import Attribute, ModelState, in_training
from stillsame.core.structure import Diagnosis, ModelStructure, TensorFacts
from stillsame.core.values import Tree
from stillsame.errors import NotApplicable


class Capability(Runner):
    missing: ClassVar[str] = "cannot take this step"
    """Completes the runner's name, in the reason for a skipped check."""


class Inspectable(Capability):
    @abstractmethod
    def model_state(self) -> ModelState:
        """Its parameters, buffers and settings."""


class Renamable(Capability):
    missing = "has no modules to rename"

    @abstractmethod
    def renamed(self, names: Mapping[str, str]) -> Runner:
        """The same model, with these modules and all inside them under other paths."""


class BindsInputs(Capability):
    missing = "takes its inputs only as they were given"

    @abstractmethod
    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        """After a run failed: what is wrong with the names, count or rank of the inputs, if anything."""

    @abstractmethod
    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        """A copy, with other arrays under the paths that a run's recorded inputs have."""

    def fitted_to(self, other: Runner) -> Runner:
        """The same model, taking inputs that were made for the other's dtype, device and layout."""
        return self


class DescribesEnvironment(Capability):
    @abstractmethod
    def environment(self) -> dict[str, str]:
        """What its results may depend on: library versions, the device and numeric flags."""


class HasNotes(Capability):
    @abstractmethod
    def notes(self, name: str) -> list[str]:
        """What the report should say of how this side ran, in the runs so far."""


class Stateful(Capability):
    """It has modes, draws random numbers, or keeps something between calls."""

    @property
    @abstractmethod
    def modes(self) -> dict[str, bool]:
        """By module path: whether it is in training mode."""

    @property
    def training(self) -> bool:
        return in_training(self.modes)

    @abstractmethod
    def with_seed(self, seed: int) -> Runner:
        """The same model, with other random draws."""

    @abstractmethod
    def in_eval_mode(self) -> Runner: ...

    @abstractmethod
    def after_calls(self, inputs: Inputs, calls: int) -> Runner: ...

    @abstractmethod
    def frozen(self) -> Runner:
        """As it is now, whatever the user does to it later."""


class Timed(Capability):
    @abstractmethod
    def seconds(self, inputs: Inputs, *, layers: bool = False) -> dict[str, float]:
        """How long one call takes, under "". With `layers`, each module's share, less its children's.

        Nothing guards the weights here, so a model that writes into them must be frozen first.
        """


class HasStructure(Capability):
    missing = "shows no layers or weights"

    @abstractmethod
    def structure(self, optimizer: object = None) -> ModelStructure: ...

    def still_optimised(self, tensors: list[TensorFacts]) -> list[bool]:
        """For each, whether some optimizer of the process holds it."""
        return [False] * len(tensors)


class Trainable(Stateful, HasStructure):
    missing = "has no training mode, and no generator that can be watched"

    @abstractmethod
    def in_train_mode(self) -> Runner: ...

    @abstractmethod
    def after_mode_switch(self) -> Runner:
        """After a switch to the other mode and back."""

    @abstractmethod
    def trained(self, inputs: Inputs, steps: int, *, train_mode: bool, gradients: bool) -> Runner:
        """After some steps, back in its present modes. Without `gradients`, weights move at random."""

    @abstractmethod
    def disturbed(self, attributes: list[Attribute]) -> Runner:
        """With other values in these attributes' tensors."""

    @abstractmethod
    def rng_watcher(self, inputs: Inputs, *, training: bool) -> AbstractContextManager[RngWatcher]:
        """For calls in this mode that follow one another, with nothing put back until the last."""

    def initialised(self, inputs: Inputs) -> Runner:
        """With its lazy layers built."""
        lazy = any(layer.lazy for layer in self.structure().layers.values())
        return self.after_calls(inputs, 1) if lazy else self


@dataclass(frozen=True)
class Loaded:
    """A checkpoint's keys that did not fit the model that it was loaded into."""

    runner: Runner
    missing: list[str]
    unexpected: list[str]


class Saveable(Capability):
    missing = "cannot be saved again"

    @abstractmethod
    def fresh(self, build: Callable[[], object] | None) -> tuple[Runner, bool]:
        """A new instance with other weights; false if it is only a copy with its saved state scrambled."""

    @abstractmethod
    def save(self, how: str | Callable[[Any, Path], object], path: Path) -> Runner:
        """Write it in a named format or with the user's code, and return it as that leaves it."""

    @abstractmethod
    def load(self, file_format: str, path: Path, modes: dict[str, bool]) -> Loaded:
        """This model with a checkpoint loaded into it."""

    @abstractmethod
    def reopen(self, how: str | Callable[[Path], object], path: Path) -> tuple[Runner, bool]:
        """The model that this one's file gives; false if that is the very instance that wrote it."""


class ReusesMemory(Capability):
    @abstractmethod
    def for_one_step(self) -> Runner:
        """For a caller that drops the runner after one more step, which may then work in its memory."""


class SavesItsOwnWay(Saveable):
    """Its library is not saved as torch is."""

    @property
    @abstractmethod
    def how_to_keep(self) -> str:
        """The fix for a value that a checkpoint leaves out."""

    @property
    @abstractmethod
    def whole_format(self) -> str | None:
        """The suffix of its library's own file for a whole model, which `save` and `reopen` take."""


class Copyable(Capability):
    missing = "cannot be copied"

    @abstractmethod
    def deep_copies(self) -> tuple[Runner, Runner]:
        """One deep copy: beside this model as it is, and beside this model with other weights."""


class OnSecondDevice(Runner):
    @abstractmethod
    def diagnosis(self, inputs: Inputs) -> Diagnosis:
        """The tensors that are on the wrong device in a run there."""


class Movable(Capability):
    missing = "has no call that moves or casts it in place"

    @abstractmethod
    def moved(self, how: Literal["device", "dtype"]) -> Runner:
        """After a move to another device, or a wider dtype, and back."""

    @abstractmethod
    def on_second_device(self) -> tuple[OnSecondDevice, bool]:
        """On another device; false if that is only simulated."""


class AcrossFrameworks(HasNotes):
    """It is compared with a model of another framework."""


C = TypeVar("C", bound=Capability)


def needs(runner: Runner, capability: type[C]) -> C:
    if not isinstance(runner, capability):
        raise NotApplicable(f"{runner.info.name} {capability.missing}")
    return runner


def state_of(runner: Runner) -> ModelState:
    return runner.model_state() if isinstance(runner, Inspectable) else ModelState({}, {"": runner.info.name})


def environment_of(runner: Runner) -> dict[str, str]:
    stated = runner.environment() if isinstance(runner, DescribesEnvironment) else this_python()
    return {"framework": runner.info.framework, **{str(name): str(value) for name, value in stated.items()}}


def this_python(*libraries: str) -> dict[str, str]:
    """With the versions of NumPy and these libraries, where they are imported."""
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in ("numpy", *libraries)}
    return {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        **{name: str(version) for name, version in versions.items() if version is not None},
    }


def notes_of(runner: Runner, name: str) -> list[str]:
    return runner.notes(name) if isinstance(runner, HasNotes) else []


def modes_of(runner: Runner) -> dict[str, bool]:
    return runner.modes if isinstance(runner, Stateful) else {"": False}


def is_training(runner: Runner) -> bool:
    return isinstance(runner, Stateful) and runner.training


def with_seed(runner: Runner, seed: int) -> Runner:
    return runner.with_seed(seed) if isinstance(runner, Stateful) else runner


def in_eval_mode(runner: Runner) -> Runner:
    return runner.in_eval_mode() if isinstance(runner, Stateful) else runner


def after_calls(runner: Runner, inputs: Inputs, calls: int) -> Runner:
    return runner.after_calls(inputs, calls) if isinstance(runner, Stateful) else runner


def frozen(runner: Runner) -> Runner:
    return runner.frozen() if isinstance(runner, Stateful) else runner


def fitted_to(runner: Runner, other: Runner) -> Runner:
    return runner.fitted_to(other) if isinstance(runner, BindsInputs) else runner


def for_one_step(runner: Runner) -> Runner:
    return runner.for_one_step() if isinstance(runner, ReusesMemory) else runner
