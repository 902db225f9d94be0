"""One side of a comparison across frameworks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from stillsame.backends.across import channels
from stillsame.backends.layered import trees
from stillsame.backends.layered.subject import LayeredSubject
from stillsame.backends.protocol import NATIVE, Inputs, Plan, Subject
from stillsame.backends.timing import Timed
from stillsame.backends.torch.subject import TorchSubject
from stillsame.trace.run import Run
from stillsame.trace.state import Census, SlotPair
from stillsame.trace.values import Array, Leaf, Tree, output_name
from stillsame.wording import listing


@dataclass(frozen=True)
class _Layout:
    given: Inputs
    inputs: Inputs
    """As this side takes them."""
    moved: bool = False
    moves: Mapping[str, channels.Move] = field(default_factory=dict)
    integers: Mapping[str, str] = field(default_factory=dict)
    """The other side's dtype for each output of whole numbers: JAX has no int64 unless asked."""
    in_numpy: bool = False


@dataclass(frozen=True)
class Ported:
    """The subject with its inputs converted. Any step that is not here is the subject's own."""

    subject: Subject
    leader: Subject | None
    """The side whose order of axes the outputs are given."""
    _layouts: dict[int, _Layout] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.subject, name)

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        layout, slots = self._layout(inputs), tuple(filter(None, map(self._taken, plan.edits.slots)))
        plan = replace(plan, edits=replace(plan.edits, slots=slots))
        if layout.in_numpy and plan.precision == "float64":  # no mode sees what NumPy computes
            run = self.subject.run(trees.map_arrays(_in_float64, layout.inputs), plan)
            run = replace(run, arithmetic=replace(run.arithmetic, partly_native=True))
        else:
            run = self.subject.run(layout.inputs, plan)
        if run.root.outputs is not None:
            run.root.outputs = {path: _shown(path, leaf, layout) for path, leaf in run.root.outputs.items()}
        return run

    def census(self) -> Census:
        """One class name in two frameworks is two classes, whose attributes need not match."""
        census = self.subject.census()
        owner = type(self.subject.model).__name__ if isinstance(self.subject, LayeredSubject) else ""
        return replace(census, layer_types={path: owner + kind for path, kind in census.layer_types.items()})

    def _taken(self, pair: SlotPair) -> SlotPair | None:
        """The other framework's value, if it has the form of this side's own."""
        if pair.a is None or pair.b is None:
            return None
        theirs, ours = pair.a.read(None), pair.b.read(None)
        if not (pair.a.holds_tensors or pair.b.holds_tensors):
            return pair
        if not _forms(theirs) == _forms(ours) == {"": _forms(ours).get("")}:
            return None
        return SlotPair(replace(pair.a, handle=trees.as_tensor(pair.a.handle)), pair.b)

    def after_calls(self, inputs: Inputs, calls: int) -> Ported:
        return replace(self, subject=self.subject.after_calls(self._layout(inputs).inputs, calls))

    def frozen(self) -> Ported:
        return replace(self, subject=self.subject.frozen())

    def seconds(self, inputs: Inputs, *, layers: bool = False) -> dict[str, float]:
        assert isinstance(self.subject, Timed)
        return self.subject.seconds(self._layout(inputs).inputs, layers=layers)

    def renamed(self, names: Mapping[str, str]) -> Ported:
        return replace(self, subject=self.subject.renamed(names))

    def with_seed(self, seed: int) -> Ported:
        return replace(self, subject=self.subject.with_seed(seed))

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        return self.subject.call_mistake(self._layout(inputs).inputs, error, rank=rank)

    def conversion_note(self, name: str) -> str | None:
        layouts = self._layouts.values()
        outputs = dict.fromkeys(output_name(path) for layout in layouts for path in layout.moves)
        moved = ["the inputs"] * any(layout.moved for layout in layouts) + list(outputs)
        return (
            f"Channels were moved between first and last for {name}, in {listing(moved)}." if moved else None
        )

    def _layout(self, given: Inputs) -> _Layout:
        if id(given) not in self._layouts:  # the layout keeps the inputs alive, so their id stays theirs
            self._layouts[id(given)] = self._found_by_trial(given)
        return self._layouts[id(given)]

    def _found_by_trial(self, given: Inputs) -> _Layout:
        is_layered = isinstance(self.subject, LayeredSubject)
        inputs = given if is_layered else trees.map_arrays(self._tensor, given)
        best, least = _Layout(given, inputs), math.inf
        if is_layered and self.leader is None:
            return best
        reference = self.leader.run(given).outputs if self.leader else {}
        other_order = channels.moved_inputs(inputs, channels.TO_LAST if is_layered else channels.TO_FIRST)
        ran = False
        for tried in filter(None, (inputs, other_order)):
            if (run := self.subject.run(tried)).failure:
                continue
            moves, gap = channels.output_moves(run.outputs, reference)
            if not ran or gap < channels.CLEARLY_CLOSER * least:
                integers = _integers(run.outputs, reference)
                best, least, ran = _Layout(given, tried, tried is not inputs, moves, integers), gap, True
            if not reference:
                break
        if not (ran or is_layered or self.subject.is_module):
            arrays = trees.map_arrays(lambda array: trees.values_of(array).data, given)
            return best if self.subject.run(arrays).failure else _Layout(given, arrays, in_numpy=True)
        return best

    def _tensor(self, array: Any) -> Any:
        """NumPy's and JAX's dtypes say nothing of the torch model."""
        if isinstance(array, torch.Tensor) or not isinstance(self.subject, TorchSubject):
            return array
        tensor, placement = trees.as_tensor(array), self.subject.placement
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
        leaf = channels.moved(leaf, layout.moves[path])
    return Array(leaf.data, layout.integers[path]) if path in layout.integers else leaf
