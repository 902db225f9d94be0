"""A model in one state. As in the torch back end, steps work on the user's objects and put them back."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, TypeVar

import torch

from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.model import Model, Weight
from stillsame.backends.torch.branch import attempt
from stillsame.backends.torch.private import without_modes
from stillsame.backends.torch.state.fingerprints import digest
from stillsame.backends.torch.state.generators import is_generator, is_global, seeded
from stillsame.backends.torch.state.snapshot import KeptValues, Snapshot
from stillsame.core.run import ROOT, Call
from stillsame.core.runner import NATIVE, Inputs, Plan
from stillsame.core.values import same_tree, within
from stillsame.errors import users_mistake
from stillsame.portable.nested import require_replayable

B = TypeVar("B", bound="ModelBranch")


class ModelSnapshot:
    def __init__(self, model: Model, earlier: ModelSnapshot | None = None) -> None:
        """With `earlier`, its objects as they are now."""
        self._model = model
        self.objects: Snapshot = earlier.objects.retaken() if earlier else Snapshot(model.holders())
        self._weights: list[Weight] = model.weights()  # an nnx variable has slots, which a snapshot misses

    def restore(self) -> bool:
        changed = self.objects.restore()
        for kept, now in zip(self._weights, self._model.weights(), strict=False):
            if kept.value is not now.value:
                kept.put(kept.value)
                changed = True
        return changed


def fingerprints(model: Model) -> dict[tuple[str, str], object]:
    """To verify that it was put back. A JAX array cannot be written to, so its identity will do."""
    found: dict[tuple[str, str], object] = {(path, "mode"): mode for path, mode in model.modes().items()}
    for weight in model.weights():
        if isinstance(weight.value, torch.Tensor):
            with without_modes():
                found[weight.path, "values"] = digest(weight.value, whole=False)
        elif trees.is_jax_array(weight.value):
            found[weight.path, "values"] = _SameArray(weight.value)
    return found


@dataclass(eq=False)
class _SameArray:
    array: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameArray) and (
            self.array is other.array or same_tree(trees.recorded(self.array), trees.recorded(other.array))
        )


@dataclass
class Restored:
    changed: bool = False


@dataclass(frozen=True)
class ModelBranch:
    model: Model
    reset: Callable[[Any], object] | None = None
    state: ModelSnapshot | None = None
    seed: int = 0
    names: Mapping[str, str] | None = None
    original: ModelBranch | None = None
    """What this model was copied from. It is guarded too, since a copy may still reach into it."""

    def shown(self, path: str) -> str:
        """The path under the names that the user gave."""
        names = self.names or {}
        old = max((old for old in names if within(path, old)), key=len, default=None)
        return path if old is None else names[old] + path[len(old) :]

    @contextmanager
    def activated(self) -> Iterator[Model]:
        """The model in this state, to be looked at but not changed."""
        if self.state is None:
            yield self.model
            return
        found = ModelSnapshot(self.model, self.state)
        try:
            self.state.restore()
            yield self.model
        finally:
            found.restore()

    @contextmanager
    def restoring(self) -> Iterator[Restored]:
        """The model in this state, with all that happens to it and to the generators undone after."""
        with self._surroundings():
            restored, found = Restored(), ModelSnapshot(self.model)
            values = KeptValues(found.objects)
            try:
                with values.watching():
                    yield restored
            finally:
                restored.changed = found.restore() | values.restore()

    def after(self: B, work: Callable[[Model], object]) -> B:
        """The branch that `work` leads to."""
        with self._surroundings(), ExitStack() as stack:
            found = ModelSnapshot(self.model)
            stack.callback(found.restore)
            for tensor in found.objects.tensors:  # unlike JAX's arrays, torch's are written in place
                tensor.data = tensor.data.clone()
            attempt(work, self.model)
            return replace(self, state=ModelSnapshot(self.model))

    @contextmanager
    def _surroundings(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.original is not None:
                stack.enter_context(self.original.restoring())
            stack.enter_context(seeded(self.seed))
            stack.enter_context(self.model.surroundings())
            stack.enter_context(self.activated())
            yield

    def seconds(self, inputs: Inputs, *, layers: bool = False) -> dict[str, float]:
        """Of the whole call only: JAX returns from a layer before its work is done."""
        with self.restoring():
            given = self.prepare(inputs)
            start = perf_counter()
            trees.recorded(attempt(self.call, given))  # reading the outputs waits for them
            return {"": perf_counter() - start}

    def call(self, given: Inputs) -> Any:
        """Inside `restoring`: one plain call, on prepared inputs."""
        with self.model.engine.watching(NATIVE, None, given, lambda: Call(ROOT, "", None, None, {})):
            return self._forward(given, NATIVE)

    def _forward(self, inputs: Inputs, plan: Plan) -> Any:
        return self.model.call(inputs)

    def prepare(self, inputs: Inputs) -> Inputs:
        """Inside `restoring`: reset the model, and give it inputs of its own."""
        if self.reset is not None:
            with users_mistake("reset(model)", "Fix it, or do not pass it."):
                self.model.hand_to(self.reset)
        return trees.map_arrays(self.model.engine.taken, self.model.arranged(_with_own_generators(inputs)))


def _with_own_generators(inputs: Inputs) -> Inputs:
    nnx = sys.modules.get("flax.nnx")
    streams = (nnx.Rngs, nnx.RngStream) if nnx else ()
    memo: dict[int, Any] = {}

    def own(path: str, leaf: Any) -> Any:
        require_replayable(path, leaf)
        private = isinstance(leaf, streams) or (is_generator(leaf) and not is_global(leaf))
        return copy.deepcopy(leaf, memo) if private else leaf

    return Inputs(*trees.mapped(own, (inputs.args, dict(inputs.kwargs))))
