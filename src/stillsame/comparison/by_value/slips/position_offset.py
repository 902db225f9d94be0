"""A table is read some rows further on or back."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Slip
from stillsame.core.run import INPUT
from stillsame.wording import count

_USUAL_OFFSETS = (1, -1, 2, -2)


def slips(region: Region) -> Iterator[Slip]:
    for index, operator in region.operators("embedding"):
        source = getattr(operator.arguments.get("indices"), "place", None)
        if source is None or region.graph.operators[region.graph.producer(source)].key.name == INPUT:
            continue
        for offset, indices in _shifted(region, region.graph.values(source)):
            yield Slip(
                *in_words(offset),
                index,
                region.new_arguments(index, partial(lambda new, arguments: {"indices": new}, indices)),
                evidence={"offset": offset},
            )


def in_words(offset: int) -> tuple[str, str, str]:
    return (
        "position-offset",
        f"{{theirs}} reads this table {count(abs(offset), 'row')} "
        f"{'later' if offset > 0 else 'earlier'} than {{ours}}",
        "Number the positions from the same start on both sides.",
    )


def _shifted(region: Region, indices: Values) -> Iterator[tuple[int, Values]]:
    """The other side's own indices, where they show; padding often keeps its row."""
    for there in region.nearby_there:
        value = region.pool.operators[there].value
        if value and value.data.dtype.kind == "i" and value.data.shape == indices.shape:
            offsets = set(np.unique(value.data - indices).tolist()) - {0}
            if len(offsets) == 1:
                yield offsets.pop(), value.data
    yield from ((offset, indices + offset) for offset in _USUAL_OFFSETS if indices.min() + offset >= 0)
