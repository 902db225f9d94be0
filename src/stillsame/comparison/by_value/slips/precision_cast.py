"""The other side passes a value through a 16-bit dtype."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from stillsame.comparison.by_value.site import Site, Variant
from stillsame.core.values import NARROW_DTYPES


def variants(site: Site) -> Iterator[Variant]:
    for index in [*site.last_agreed, *(site.rejoin[:1] if site.rejoin else ())]:
        for dtype, rounded in NARROW_DTYPES.items():
            if site.is_new_there(index, rounded(site.graph.values(index))):
                yield Variant(
                    "precision-cast",
                    f"{{theirs}} rounds this result to {dtype}, and {{ours}} does not",
                    "Remove the cast; if it is meant, give a tolerance.",
                    index,
                    site.new_result(index, partial(lambda f, seen: f(seen.value), rounded)),
                )
