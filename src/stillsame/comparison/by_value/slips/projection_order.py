"""Gate and up, or q, k and v, are dealt out of their weights in another order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Slip
from stillsame.comparison.by_value.slips.projections import Projections, projections_at
from stillsame.wording import listing

_MOST_PARTS = 4
_FIX = "Reorder the weight's rows when converting, so that each part lies where {theirs} reads it."


def slips(region: Region) -> Iterator[Slip]:
    for group in projections_at(region):
        for how, rows in _orders(region, group) if len(group.sizes) <= _MOST_PARTS else ():
            yield Slip("projection-order", how, _FIX, group.operators[0], group.reordered(rows), group.where)


def _orders(region: Region, group: Projections) -> Iterator[tuple[str, Values]]:
    sizes, values = group.sizes, group.values
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    separate = len(group.operators) > 1
    names = (
        [path.rpartition(".")[2] for path in group.paths]
        if separate
        else [f"part {n + 1}" for n in range(len(sizes))]
    )
    common = math.gcd(*sizes)
    for groups in (n for n in range(2, common + 1) if common % n == 0):
        by_group = np.concatenate([part.reshape(groups, -1) for part in parts], axis=1).ravel()
        for rows in (by_group, np.argsort(by_group)):
            if region.is_new_there(group.operators[0], values[:, rows[: sizes[0]]]):
                layouts = [f"interleaved in {groups} groups", "one after another"]
                reads, holds = layouts[::-1] if rows is by_group else layouts
                yield f"{{theirs}} reads {listing(names)} {reads}, but its weight holds them {holds}", rows
    for order in list(itertools.permutations(range(len(sizes))))[1:]:
        if [sizes[part] for part in order] == sizes:
            reordered = listing(names[part] for part in order)
            message = f"{{theirs}} uses {reordered} where {{ours}} uses {listing(names)}"
            yield message, np.concatenate([parts[part] for part in order])
