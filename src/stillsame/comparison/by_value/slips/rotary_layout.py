"""Rotary embeddings pair neighbouring channels on one side, and the two halves of a head on the other."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from stillsame.comparison.by_value.site import Region, Slip
from stillsame.comparison.by_value.slips.projections import projections_at

WORDS = (
    "rotary-layout",
    "one side rotates neighbouring channels as pairs, the other the two halves of a head",
    "Use one layout on both sides, or reorder the rows of the query and key weights to suit.",
)


def slips(region: Region) -> Iterator[Slip]:
    graph = region.graph
    agreed = (
        graph.operators[parent].value
        for parent in graph.operators[region.first].parents
        if graph.matches(parent)
    )
    head = next((value.data.shape[-1] for value in agreed if value and value.data.ndim == 4), None)
    for group in projections_at(region) if head else ():
        for size in dict.fromkeys(
            (head, 2 * head) if head else ()
        ):  # a half may have been sliced off already
            if len(group.sizes) != 3 or size % 2 or size < 4 or any(part % size for part in group.sizes[:2]):
                continue
            rotated = sum(group.sizes[:2])
            for shape in ((2, size // 2), (size // 2, 2)):
                rows = np.arange(sum(group.sizes))
                rows[:rotated] = rows[:rotated].reshape(-1, *shape).swapaxes(1, 2).ravel()
                yield Slip(
                    *WORDS,
                    group.operators[0],
                    group.reordered(rows),
                    graph.operators[region.first].key.path,
                )
