"""A norm adds another epsilon."""

from __future__ import annotations

from collections.abc import Iterator

from stillsame.comparison.by_value.site import Region, Slip
from stillsame.comparison.by_value.slips.fitting import fitted, with_scalar

_LARGEST = 0.1
_USUAL = 1e-5


def slips(region: Region) -> Iterator[Slip]:
    for index, operator in region.operators():
        name = "other" if operator.key.name.rstrip("_") == "add" else "eps"  # a norm that is spelled out
        ours = operator.arguments.get(name)
        if not isinstance(ours, float) or not 0 < ours <= _LARGEST:
            continue
        theirs = fitted(region, index, name, ours, max(2 * ours, _USUAL))
        if theirs is not None and theirs <= _LARGEST:
            yield Slip(
                *in_words(ours, theirs),
                index,
                with_scalar(region, index, name, theirs),
                evidence={"ours": ours, "theirs": theirs},
            )


def in_words(ours: float, theirs: float) -> tuple[str, str, str]:
    return (
        "norm-epsilon",
        f"the norm's epsilon is {ours:g} in {{ours}} and {theirs:g} in {{theirs}}",
        f"Set the epsilon to {ours:g} in {{theirs}}, or to {theirs:g} in {{ours}}.",
    )
