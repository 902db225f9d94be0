"""Tracing kept the one branch that its example took."""

from __future__ import annotations

from collections.abc import Iterator

from stillsame.comparison.by_value.site import Region, Slip

_LOOK_BACK = 60


def slips(region: Region) -> Iterator[Slip]:
    for index in reversed(
        range(max(0, region.first - _LOOK_BACK), region.first) if region.other_is_exported else ()
    ):
        operator = region.graph.operators[index]
        # The operator that hands a tensor's truth to an `if`.
        if operator.key.name == "_local_scalar_dense" and operator.value and operator.value.dtype == "bool":
            yield Slip(
                "baked-branch",
                "it branches on a tensor's value, and {theirs} always takes the branch it was traced with",
                "Write it without the `if` (a mask or torch.where), or use torch.cond, and export again.",
                index,
                region.new_result(index, lambda seen: ~seen.value),
            )
