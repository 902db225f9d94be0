"""Tracing kept the one branch that its example took."""

from __future__ import annotations

from collections.abc import Iterator

from stillsame.comparison.by_value.site import Site, Variant

_LOOK_BACK = 60


def variants(site: Site) -> Iterator[Variant]:
    for index in reversed(
        range(max(0, site.first - _LOOK_BACK), site.first) if site.other_is_exported else ()
    ):
        operator = site.graph.operators[index]
        # The operator that hands a tensor's truth to an `if`.
        if operator.key.name == "_local_scalar_dense" and operator.value and operator.value.dtype == "bool":
            yield Variant(
                "baked-branch",
                "it branches on a tensor's value, and {theirs} always takes the branch it was traced with",
                "Write it without the `if` (a mask or torch.where), or use torch.cond, and export again.",
                index,
                site.new_result(index, lambda seen: ~seen.value),
            )
