"""The other side passes a value through a 16-bit dtype."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from stillsame.comparison.by_value.site import Region, Slip
from stillsame.core.values import NARROW_DTYPES


def slips(region: Region) -> Iterator[Slip]:
    for index in [*region.last_agreed, *(region.rejoin[:1] if region.rejoin else ())]:
        for dtype, rounded in NARROW_DTYPES.items():
            if region.is_new_there(index, rounded(region.graph.values(index))):
                yield Slip(
                    "precision-cast",
                    f"{{theirs}} rounds this result to {dtype}, and {{ours}} does not",
                    "Remove the cast; if it is meant, give a tolerance.",
                    index,
                    region.new_result(index, partial(lambda f, seen: f(seen.value), rounded)),
                )
