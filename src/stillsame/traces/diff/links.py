"""Which tensor of one trace answers to which of the other: by name where that holds, else by value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from stillsame.core.run import CallKey
from stillsame.traces.diff.gaps import Apart, SketchBudget, apart, comparable
from stillsame.traces.diff.pair import Pair, Recorded
from stillsame.traces.model import Batch, StoredCall, Value
from stillsame.traces.sketch import Floats

# Unrelated tensors of one size are 1.4 apart.
_RELATED = 0.5
_NEAREST = 4


class Step(NamedTuple):
    """A tensor going into a layer or coming out."""

    layer: StoredCall
    part: Literal["inputs", "outputs"]
    path: str
    value: Value


@dataclass(frozen=True)
class Link:
    ours: Step
    theirs: Step
    gap: Apart
    agrees: bool
    size: float
    """The relative gap, at the precision that it was judged in."""


def informative(value: Value) -> bool:
    """Zeros and masks agree with anything of their kind, and have many spellings."""
    sketch = value.sketch
    return bool(sketch.norm or (sketch.non_finite == value.size > 0) or len(set(sketch.samples)) > 2)


class Flow:
    """The tensors of one batch in execution order, and a way to find those near a given one."""

    def __init__(self, batch: Batch) -> None:
        self.steps = list(_steps(batch.layers))
        self.layers = {layer.key: layer for layer in batch.layers}
        self.parents = {layer.parent for layer in batch.layers}
        self.first: dict[Value, Step] = {}
        self.consumers: dict[Value, list[StoredCall]] = defaultdict(list)
        self._alike: dict[tuple[int, ...], list[tuple[Value, Floats]]] = {}
        for step in self.steps:
            self.first.setdefault(step.value, step)
            if step.part == "inputs":
                self.consumers[step.value].append(step.layer)
        for value in self.first:
            rows = [(value, reading.native.projections) for reading in value.readings]
            self._alike.setdefault(value.lengths, []).extend(rows)
        self._tables = {lengths: np.array([row for _, row in rows]) for lengths, rows in self._alike.items()}

    def nearest(self, value: Value) -> list[Value]:
        table = self._tables.get(value.lengths)
        if table is None:
            return []
        distances = np.min(
            [np.square(table - r.native.projections).sum(axis=1) for r in value.readings], axis=0
        )
        order = np.argsort(distances, kind="stable")[: _NEAREST * len(value.readings)]
        return list(dict.fromkeys(self._alike[value.lengths][index][0] for index in order))


def steps_of(layer: StoredCall, part: Literal["inputs", "outputs"]) -> list[Step]:
    values = layer.inputs if part == "inputs" else layer.outputs
    return [Step(layer, part, path, value) for path, value in values.items()]


def _steps(layers: list[StoredCall]) -> Iterator[Step]:
    running: list[StoredCall] = []
    for layer in layers:
        while running and running[-1] is not layer.parent:
            yield from steps_of(running.pop(), "outputs")
        running.append(layer)
        yield from steps_of(layer, "inputs")
    while running:
        yield from steps_of(running.pop(), "outputs")


def _twins(pair: Pair) -> dict[str, str]:
    """Where modules were renamed, their weights still tell which is which."""
    ours, theirs = (_by_weight(side) for side in pair.sides)
    return {path: theirs[mark] for mark, path in ours.items() if theirs.get(mark, path) != path}


def _by_weight(side: Recorded) -> dict[tuple[int, int], str]:
    """Modules by their largest parameter, if no other has the same. A checksum ignores the layout."""
    holders = defaultdict(list)
    for path, held in side.held_by.items():
        own = (x for x in held.values() if x.role == "parameter" and x.module == path)
        if marks := [(value.size, value.checksum) for x in own for value in x.tensors.values()]:
            holders[max(marks)].append(path)
    return {mark: paths[0] for mark, paths in holders.items() if len(paths) == 1 and paths[0]}


class Links:
    def __init__(self, pair: Pair, noise: SketchBudget) -> None:
        self.ours, self.theirs = Flow(pair.a.batch), Flow(pair.b.batch)
        self.noise = noise
        self._rebuilt = self.ours.layers.keys() != self.theirs.layers.keys()
        self._twins = _twins(pair) if self._rebuilt else {}
        self._known: dict[Step, Link | None] = {}

    def of(self, step: Step) -> Link | None:
        """None where the other trace shows nothing like it, as for a result that it fuses away."""
        if step not in self._known:
            self._known[step] = self._find(step)
        return self._known[step]

    def inputs_agree(self, layer: StoredCall) -> bool:
        links = [self.of(step) for step in steps_of(layer, "inputs") if informative(step.value)]
        found = [link for link in links if link is not None]
        return layer.parent is None or (all(link.agrees for link in found) and bool(found or not links))

    def _link(self, ours: Step, theirs: Step) -> Link:
        gap = apart(ours.value, theirs.value, self.noise.layouts)
        size = gap.relative(self.noise.distance(gap))
        return Link(ours, theirs, gap, not self.noise.exceeded(gap), size)

    def _find(self, step: Step) -> Link | None:
        named = self._by_name(step)
        if named is not None and (named.agrees or self._name_decides(named)):
            return named
        if not informative(step.value):
            return None
        near = [self._link(step, self.theirs.first[value]) for value in self.theirs.nearest(step.value)]
        near.sort(key=lambda link: (not link.agrees, link.size))
        if near and near[0].agrees:
            return near[0]
        related = [link for link in near[:1] if link.size < _RELATED] + self._made_of_the_same(step)
        if found := next(filter(self._mutual, related), None):
            return found
        if named is None or step.part == "inputs" or not self._same_place(named):
            return None
        return named if self._same_extent(named) else None

    def _same_extent(self, link: Link) -> bool:
        """Theirs does not also do the work of our next layers, as one with an activation built in does."""
        does_nothing = link.theirs.value in link.theirs.layer.inputs.values()
        return does_nothing or self._mutual(link)

    def _by_name(self, step: Step) -> Link | None:
        key = step.layer.key
        twin = self._twins.get(key.path)
        namesake = self.theirs.layers.get(key if twin is None else CallKey(twin, key.occurrence))
        if namesake is None:
            return None
        ours, layouts = steps_of(step.layer, step.part), self.noise.layouts
        taken = {other.path for other in ours} - {step.path}
        theirs = [other for other in steps_of(namesake, step.part) if other.path not in taken]
        # A mask is spelled in booleans or in floats, and either gives the same.
        theirs = [other for other in theirs if other.value.inexact == step.value.inexact]
        links = [self._link(step, other) for other in theirs if other.path == step.path and twin is None] or [
            self._link(step, other) for other in theirs if comparable(step.value, other.value, layouts)
        ]
        return min(links, key=lambda link: link.size, default=None)

    def _name_decides(self, link: Link) -> bool:
        """Elsewhere a name may mislead: one layer more in a sequence renames all that follow."""
        step = link.ours
        same_type = step.layer.layer_type == link.theirs.layer.layer_type
        if step.part == "inputs":
            alike = informative(step.value) or step.value.shape == link.theirs.value.shape
            return alike and (same_type or step.layer.key.path in self._twins)
        passed_on = self.ours.first[step.value] != step
        if not ((same_type or passed_on) and self._same_place(link)):
            return False
        is_leaf = step.layer not in self.ours.parents
        return not self._rebuilt or is_leaf or self._same_extent(link)

    def _same_place(self, link: Link) -> bool:
        named = (
            self._by_name(step) for step in steps_of(link.ours.layer, "inputs") if informative(step.value)
        )
        return all(found.agrees for found in named if found) and self.inputs_agree(link.ours.layer)

    def _made_of_the_same(self, step: Step) -> list[Link]:
        """A gross fault leaves no likeness, but the layers that took the same input are still known."""
        if step.part == "inputs" or step.layer in self.ours.parents:
            return []
        given = (self.of(other) for other in steps_of(step.layer, "inputs") if informative(other.value))
        links = [
            self._link(step, made)
            for link in given
            if link and link.agrees
            for layer in self.theirs.consumers[link.theirs.value]
            for made in steps_of(layer, "outputs")
            if self.theirs.first[made.value] == made and made.value.lengths == step.value.lengths
        ]
        return sorted(links, key=lambda link: link.size)

    def _mutual(self, link: Link) -> bool:
        """Their tensor is not much nearer to another of ours."""
        rivals = (self.ours.first[value] for value in self.ours.nearest(link.theirs.value))
        return not any(self._link(rival, link.theirs).size < link.size / 2 for rival in rivals)
