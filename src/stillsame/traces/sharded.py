"""A trace of a model on many ranks. Each rank sketches its own pieces of the weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from stillsame.backends.distributed import requests
from stillsame.backends.distributed.joining import AxisRule, wholes
from stillsame.backends.distributed.runner import DistributedRunner
from stillsame.backends.distributed.team import Held
from stillsame.comparison.side import Side
from stillsame.core.capabilities import environment_of, modes_of
from stillsame.core.padding import Padding
from stillsame.core.pieces import Joined, Piece
from stillsame.core.run import Run
from stillsame.core.runner import NATIVE, Inputs, Plan
from stillsame.core.values import Array, Leaf, join
from stillsame.traces.model import StoredAttribute, Trace, Value
from stillsame.traces.recording import batches_of, usual_rounding
from stillsame.traces.values import added, attributes_of, weight_value

_HEADS_AXES = 4  # batch, head, position, feature


def as_the_weights(lengths: frozenset[int]) -> AxisRule:
    """With no reference, tensors that differ by rank are pieces if they make up a sharded weight's axis."""

    def axis(arrays: list[Array], reference: Leaf | None) -> int | None:
        shape = arrays[0].data.shape
        if not shape or not any(_apart(arrays[0], other, Padding({})) for other in arrays[1:]):
            return None
        if len(shape) == _HEADS_AXES and sum(x.data.shape[1] for x in arrays) * shape[-1] in lengths:
            return 1
        return len(shape) - 1 if sum(x.data.shape[-1] for x in arrays) in lengths else None

    return axis


def _apart(a: Leaf, b: Leaf, padding: Padding) -> bool:
    return padding.gap(a, b).relative > usual_rounding(a)


class EveryRank(DistributedRunner):
    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        """An output that is not the same on every rank is kept once for each, so that no diff misses it."""
        run = super().run(inputs, plan)
        padding = Padding.of(run.root.inputs)
        for path, leaf in list(run.outputs.items()):
            for ranks, copy in wholes(leaf.held).items() if isinstance(leaf, Joined) else ():
                if _apart(leaf, copy, padding):
                    run.outputs[join(path, f"on_rank_{ranks[0]}")] = copy
        return run


def sharded_trace(runner: DistributedRunner, sides: Sequence[Side]) -> Trace:
    batches = batches_of(sides, full=False)
    pieces = runner.team.each(_sketched_pieces, runner.key)

    def whole(attribute: StoredAttribute) -> StoredAttribute:
        places = {name: (attribute.path, name) for name in attribute.tensors}
        parts = {name: [own[place] for own in pieces if place in own] for name, place in places.items()}
        tensors = {name: added(parts[name] or [value]) for name, value in attribute.tensors.items()}
        return replace(attribute, tensors=tensors)

    attributes = list(map(whole, attributes_of(runner.own.model_state(), whole=False)))
    environment = {**environment_of(runner.own), "world size": str(len(runner.team.ranks))}
    return Trace(environment, runner.info.dtype, False, modes_of(runner), attributes, batches)


def _sketched_pieces(held: Held, key: object) -> dict[tuple[str, str], Value]:
    """Those that belong to rank 0's copy of each weight."""
    return {
        (path, name): weight_value(leaf, whole=False)
        for path, attribute in requests.attributes(held, key).items()
        for name, leaf in (attribute.read(None) if attribute.holds_tensors else {}).items()
        if isinstance(leaf, Piece) and 0 in leaf.spot.team
    }
