"""The target in the worker, and every state that steps have led to. One state is active at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import users_mistake
from ..portable import parcels
from ..portable.framework import Framework
from ..portable.generators import seed_all
from ..portable.nested import within
from ..portable.reachable import named_modules
from ..portable.values import map_arrays
from .facts import placement
from .running import Arguments
from .snapshot import WorkerSnapshot


@dataclass(frozen=True)
class SavedState:
    model: Any
    snapshot: WorkerSnapshot
    original: WorkerSnapshot | None = None
    """Of the model that this one was copied from, which a copy may still reach into."""

    def restore(self) -> bool:
        return self.snapshot.restore() | (self.original is not None and self.original.restore())


class Stage:
    def __init__(self, framework: Framework, frameworks: list[Framework], target: dict[str, Any]) -> None:
        self.framework, self.frameworks, self.target = framework, frameworks, target
        self.held: dict[int, Any] = {}
        """The states and inputs that the other process refers to by number."""
        self.activated: SavedState | None = None
        self._numbers = itertools.count()

    def hold(self, value: Any) -> int:
        number = next(self._numbers)
        self.held[number] = value
        return number

    def kept(self, model: Any, earlier: WorkerSnapshot | None = None) -> dict[str, Any]:
        """The model as it is now, as a new state with the facts that are asked of every runner."""
        return self.described(SavedState(model, WorkerSnapshot(self.framework, model, earlier)))

    def described(self, state: SavedState) -> dict[str, Any]:
        framework = self.framework
        modules = named_modules(framework, state.model)
        return {
            "number": self.hold(state),
            "dtype": placement(framework, modules)[0],
            "modes": {path: framework.is_training(module) for path, module in modules.items()},
            "is_module": isinstance(state.model, framework.module_type),
            "exported": framework.is_exported(state.model),
            "is_compiled": any(map(framework.is_compiled, modules.values())),
        }

    def activate(self, state: SavedState) -> None:
        """For a look that changes nothing."""
        if self.activated is not state:
            state.restore()
            self.activated = state

    def shared(self, inputs: Arguments) -> dict[str, Any]:
        """Each argument both by number, for this process, and by value, for any other."""

        def share(value: Any) -> list[Any]:
            return [self.hold(value), parcels.packed(self.framework, value, [])]

        return {
            "args": list(map(share, inputs.args)),
            "kwargs": {n: share(v) for n, v in inputs.kwargs.items()},
        }


@dataclass(frozen=True)
class ModelInState:
    stage: Stage
    state: SavedState
    seed: int = 0
    names: dict[str, str] | None = None
    inputs_made_for: str | None = None
    """The dtype of another model."""

    @property
    def framework(self) -> Framework:
        return self.stage.framework

    @property
    def model(self) -> Any:
        return self.state.model

    def look(self) -> dict[str, Any]:
        """Its modules, to be looked at but not changed."""
        self.stage.activate(self.state)
        modules = named_modules(self.framework, self.model)
        names, kept, mapped = self.names or {}, {}, {}
        for path, module in modules.items():
            old = max((old for old in names if within(path, old)), key=len, default=None)
            if old:
                mapped[names[old] + path[len(old) :]] = module
            else:
                kept[path] = module
        return {**kept, **mapped}

    def enter(self) -> dict[str, Any]:
        """Its modules, seeded and free to be changed: the next step puts its own state on."""
        modules = self.look()
        self.stage.activated = None
        seed_all(self.stage.frameworks, self.seed)
        return modules

    def leave(self) -> bool:
        """Undo what happened since `enter`, and say whether anything did."""
        changed = self.state.restore()
        self.stage.activated = self.state
        return changed

    def after(self, work: Callable[[Any], object]) -> dict[str, Any]:
        """The state that `work` leads to."""
        self.enter()
        work(self.model)
        return self.stage.kept(self.model, self.state.snapshot)

    def taking(self, value: Any, modules: dict[str, Any]) -> Any:
        """A copy to write into, converted if it was made for another model."""
        framework = self.framework
        dtype = placement(framework, modules)[0] if self.inputs_made_for else None

        def own(array: Any) -> Any:
            if isinstance(array, np.ndarray):
                return array.copy()
            return framework.copy(array, dtype if framework.dtype(array) == self.inputs_made_for else None)

        return map_arrays(framework, own, value)

    def given(self, inputs: dict[str, Any], modules: dict[str, Any]) -> Arguments:
        """Inputs as they came over the wire: some held here, the others as one parcel."""
        device = placement(self.framework, modules)[1]
        sent = iter(parcels.unpacked(self.framework, inputs["parcel"], device))
        values = [next(sent) if number is None else self.stage.held[number] for number in inputs["numbers"]]
        split = len(values) - len(inputs["names"])
        return Arguments(tuple(values[:split]), dict(zip(inputs["names"], values[split:])))

    def reset(self) -> None:
        reset = self.stage.target.get("reset")
        if reset is not None:
            with users_mistake("reset(model)", "Fix it, or do not pass it."):
                reset(self.model)

    def prepare(self, inputs: dict[str, Any], modules: dict[str, Any]) -> Arguments:
        """After `enter`: reset the model, and give it inputs of its own."""
        self.reset()
        prepared: Arguments = self.taking(self.given(inputs, modules), modules)
        return prepared

    def call(self, inputs: dict[str, Any], *, gradients: bool = False) -> Any:
        """After `enter`: one plain call."""
        given = self.prepare(inputs, named_modules(self.framework, self.model))
        return self.framework.call(self.model, *given, gradients=gradients)


def set_modes(framework: Framework, model: object, modes: dict[str, bool]) -> None:
    """Through `train()`, as a user would: a module may act on the change."""
    for path, module in named_modules(framework, model).items():
        wanted = modes.get(path, modes.get("", False))
        if framework.is_training(module) != wanted:
            framework.set_mode(module, wanted)


def set_mode(framework: Framework, model: object, training: bool) -> None:
    if isinstance(model, framework.module_type):
        framework.set_mode(model, training)
    else:
        set_modes(framework, model, {"": training})
