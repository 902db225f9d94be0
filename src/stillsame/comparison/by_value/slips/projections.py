"""Linear layers that share one input, such as q, k and v, whether separate or fused."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Rename
from stillsame.comparison.by_value.twins import common_parent
from stillsame.core.run import Operand
from stillsame.core.runner import Edits
from stillsame.core.state import AttributePair
from stillsame.core.values import Array

_NEIGHBOURS = 40


@dataclass(frozen=True)
class Projections:
    region: Region
    operators: list[int]
    sizes: list[int]
    """Of the parts, side by side."""

    @property
    def paths(self) -> list[str]:
        return [self.region.graph.operators[index].key.path for index in self.operators]

    @property
    def where(self) -> str:
        return common_parent(self.paths)

    @property
    def values(self) -> Values:
        return np.concatenate([self.region.graph.values(index) for index in self.operators], axis=-1)

    def reordered(self, rows: Values) -> Callable[[Rename], Edits]:
        """With the output features, taken side by side, in that order."""
        shapes = [self.region.graph.operators[index].arguments["mat2"].shape for index in self.operators]
        widths = [shape[-1] for shape in shapes]

        def edits(rename: Rename) -> Edits:
            pairs = []
            held = [
                attribute
                for attribute in self.region.model_state().attributes.values()
                if attribute.role == "parameter"
            ]
            for ndim in (2, 1):  # weights, then biases
                found = [
                    (s, leaf.data)
                    for path, shape in zip(self.paths, shapes, strict=True)
                    for s in held
                    if s.module == rename(path) and isinstance(leaf := s.read(None).get(""), Array)
                    # A layer may use a slice of its parameter, or that of a child which it never calls.
                    if sorted(leaf.data.shape) == sorted(shape[-ndim:])
                ]
                if len(found) != len(widths):
                    continue
                axes = [
                    0 if len(data) == width else 1 for (_, data), width in zip(found, widths, strict=True)
                ]
                stacked = np.concatenate(
                    [np.swapaxes(data, 0, axis) for (_, data), axis in zip(found, axes, strict=True)]
                )
                parts = np.split(stacked[rows], np.cumsum(widths)[:-1])
                for (attribute, _), part, axis in zip(found, parts, axes, strict=True):
                    pairs.append(
                        AttributePair(replace(attribute, handle=np.swapaxes(part, 0, axis).copy()), attribute)
                    )
            return Edits(tuple(pairs))

        return edits


def projections_at(region: Region) -> Iterator[Projections]:
    graph = region.graph
    groups: list[list[int]] = []
    for index in (*region.last_agreed, region.first):
        if (source := _linear_input(region, index)) is not None:
            near = range(max(0, index - _NEIGHBOURS), min(index + _NEIGHBOURS, len(graph.operators)))
            group = [other for other in near if _linear_input(region, other) == source]
            if group not in groups:
                groups.append(group)
    for group in groups:
        widths = [graph.values(index).shape[-1] for index in group]
        if len(group) > 1:
            yield Projections(region, group, widths)
            continue
        after = graph.operators[group[0] : group[0] + _NEIGHBOURS]
        given = [
            op.arguments["split_sizes"]
            for op in after
            if sum(op.arguments.get("split_sizes") or ()) == widths[0]
        ]
        for sizes in given[:1] or [
            [widths[0] // parts] * parts for parts in (3, 2) if widths[0] % parts == 0
        ]:
            yield Projections(region, group, sizes)


def _linear_input(region: Region, index: int) -> int | None:
    operator = region.graph.operators[index]
    weight = operator.arguments.get("mat2")
    if not (isinstance(weight, Operand) and weight.place is None and operator.parents and operator.value):
        return None
    return region.graph.producer(operator.parents[0]) if operator.value.data.ndim == 2 else None
