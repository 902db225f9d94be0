"""Two models of different frameworks, each made to take the other's inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from stillsame.backends.adapters import Wrapper
from stillsame.backends.channels import CLEARLY_CLOSER, TO_FIRST, TO_LAST, Move, moved, output_moves
from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.recognition import model_for
from stillsame.backends.jax_keras.runner import LayeredRunner
from stillsame.backends.torch.runner import TorchRunner
from stillsame.core.capabilities import AcrossFrameworks, BindsInputs, Timed, fitted_to, needs
from stillsame.core.run import Run
from stillsame.core.runner import NATIVE, Inputs, Plan, Runner
from stillsame.core.state import AttributePair, ModelState
from stillsame.core.values import Array, Leaf, Tree, output_name
from stillsame.wording import listing


def _has_channels(leaf: Any) -> bool:
    return (
        trees.is_array(leaf) and leaf.ndim > 2 and (trees.is_float(leaf) or trees.dtype_of(leaf) == "uint8")
    )


def moved_inputs(inputs: Inputs, move: Move) -> Inputs | None:
    """None if no input can have channels."""
    if not any(_has_channels(leaf) for _, leaf in trees.leaves((inputs.args, inputs.kwargs))):
        return None
    return trees.map_arrays(
        lambda array: trees.as_tensor(array).movedim(*move).contiguous() if _has_channels(array) else array,
        inputs,
    )


@dataclass(frozen=True)
class _Layout:
    given: Inputs
    inputs: Inputs
    """As this side takes them."""
    moved: bool = False
    moves: Mapping[str, Move] = field(default_factory=dict)
    integers: Mapping[str, str] = field(default_factory=dict)
    """The other side's dtype for each output of whole numbers: JAX has no int64 unless asked."""
    in_numpy: bool = False


@dataclass(frozen=True)
class Ported(Wrapper, BindsInputs, Timed, AcrossFrameworks):
    """A runner with its inputs and outputs converted."""

    leader: Runner | None
    """The side whose order of axes the outputs are given."""
    _layouts: dict[int, _Layout] = field(default_factory=dict)

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        layout, attributes = (
            self._layout(inputs),
            tuple(filter(None, map(self._taken, plan.edits.attributes))),
        )
        plan = replace(plan, edits=replace(plan.edits, attributes=attributes))
        if layout.in_numpy and plan.precision == "float64":  # no mode sees what NumPy computes
            run = self.inner.run(trees.map_arrays(_in_float64, layout.inputs), plan)
            run = replace(run, arithmetic=replace(run.arithmetic, partly_native=True))
        else:
            run = self.inner.run(layout.inputs, plan)
        if run.root.outputs is not None:
            run.root.outputs = {path: _shown(path, leaf, layout) for path, leaf in run.root.outputs.items()}
        return run

    def model_state(self) -> ModelState:
        """One class name in two frameworks is two classes, whose attributes need not match."""
        model_state = super().model_state()
        owner = type(self.inner.model).__name__ if isinstance(self.inner, LayeredRunner) else ""
        return replace(
            model_state, layer_types={path: owner + kind for path, kind in model_state.layer_types.items()}
        )

    def _taken(self, pair: AttributePair) -> AttributePair | None:
        """The other framework's value, if it has the form of this side's own."""
        if pair.a is None or pair.b is None:
            return None
        theirs, ours = pair.a.read(None), pair.b.read(None)
        if not (pair.a.holds_tensors or pair.b.holds_tensors):
            return pair
        if not _forms(theirs) == _forms(ours) == {"": _forms(ours).get("")}:
            return None
        return AttributePair(replace(pair.a, handle=trees.as_tensor(pair.a.handle)), pair.b)

    def seconds(self, inputs: Inputs, *, layers: bool = False) -> dict[str, float]:
        return needs(self.inner, Timed).seconds(self._layout(inputs).inputs, layers=layers)

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        return needs(self.inner, BindsInputs).call_mistake(self._layout(inputs).inputs, error, rank=rank)

    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        return needs(self.inner, BindsInputs).edited_inputs(inputs, values)

    def inner_inputs(self, inputs: Inputs) -> Inputs:
        return self._layout(inputs).inputs

    def notes(self, name: str) -> list[str]:
        layouts = self._layouts.values()
        outputs = dict.fromkeys(output_name(path) for layout in layouts for path in layout.moves)
        moved = ["the inputs"] * any(layout.moved for layout in layouts) + list(outputs)
        return [f"Channels were moved between first and last for {name}, in {listing(moved)}."] * bool(moved)

    def _layout(self, given: Inputs) -> _Layout:
        if id(given) not in self._layouts:  # the layout keeps the inputs alive, so their id stays theirs
            self._layouts[id(given)] = self._found_by_trial(given)
        return self._layouts[id(given)]

    def _found_by_trial(self, given: Inputs) -> _Layout:
        is_layered = isinstance(self.inner, LayeredRunner)
        inputs = given if is_layered else trees.map_arrays(self._tensor, given)
        best, least = _Layout(given, inputs), math.inf
        if is_layered and self.leader is None:
            return best
        reference = self.leader.run(given).outputs if self.leader else {}
        other_order = moved_inputs(inputs, TO_LAST if is_layered else TO_FIRST)
        ran = False
        for tried in filter(None, (inputs, other_order)):
            if (run := self.inner.run(tried)).failure:
                continue
            moves, gap = output_moves(run.outputs, reference)
            if not ran or gap < CLEARLY_CLOSER * least:
                integers = _integers(run.outputs, reference)
                best, least, ran = _Layout(given, tried, tried is not inputs, moves, integers), gap, True
            if not reference:
                break
        if not (ran or is_layered or self.info.is_module):
            arrays = trees.map_arrays(lambda array: trees.values_of(array).data, given)
            return best if self.inner.run(arrays).failure else _Layout(given, arrays, in_numpy=True)
        return best

    def _tensor(self, array: Any) -> Any:
        """NumPy's and JAX's dtypes say nothing of the torch model."""
        if isinstance(array, torch.Tensor) or not isinstance(self.inner, TorchRunner):
            return array
        tensor, placement = trees.as_tensor(array), self.inner.placement
        dtype = torch.int64 if tensor.dtype == torch.int32 else None
        if tensor.is_floating_point():
            dtype = placement.dtype or (None if trees.is_jax_array(array) else torch.get_default_dtype())
        return tensor.to(device=placement.device, dtype=dtype)


def _in_float64(array: Any) -> Any:
    return array.astype("float64") if trees.is_float(array) else array


def _forms(tree: Tree) -> dict[str, object]:
    return {path: leaf.data.shape if isinstance(leaf, Array) else None for path, leaf in tree.items()}


def _integers(outputs: Tree, reference: Tree) -> dict[str, str]:
    pairs = ((path, leaf, reference.get(path)) for path, leaf in outputs.items())
    return {
        path: theirs.dtype
        for path, ours, theirs in pairs
        if isinstance(ours, Array)
        and isinstance(theirs, Array)
        and (ours.dtype, theirs.dtype) == ("int32", "int64")
    }


def _shown(path: str, leaf: Leaf, layout: _Layout) -> Leaf:
    if not isinstance(leaf, Array):
        return leaf
    if path in layout.moves and leaf.data.ndim > 2:
        leaf = moved(leaf, layout.moves[path])
    return Array(leaf.data, layout.integers[path]) if path in layout.integers else leaf


@dataclass(frozen=True)
class TorchBesideOthers(TorchRunner):
    """A torch model in a process that has JAX or Keras too."""

    def fitted_to(self, other: Runner) -> Runner:
        return beside(self, other) if isinstance(other, LayeredRunner) else super().fitted_to(other)


def runner_among_frameworks(given: object, reset: Callable[[Any], object] | None) -> Runner | None:
    """None if it is no model at all."""
    if (model := model_for(given)) is not None:
        return LayeredRunner(model, reset)
    return TorchBesideOthers.of(given, reset) if callable(given) else None


def beside(runner: Runner, other: Runner) -> Runner:
    kinds = {type(side.model) for side in (runner, other) if isinstance(side, LayeredRunner)}
    both_layered = isinstance(runner, LayeredRunner) and isinstance(other, LayeredRunner)
    if both_layered and len(kinds) == 1:
        return runner
    # Flax and Keras keep channels last, so it is theirs to follow the other side's order.
    follows = isinstance(runner, LayeredRunner) and not both_layered
    return Ported(runner, fitted_to(other, runner) if follows else None)
