"""The attributes in which two models differ, and the search for those that matter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from stillsame.core.state import Attribute, AttributePair, ModelState
from stillsame.core.values import same_tree

T = TypeVar("T")

_BLAME_ORDER = ("mode", "parameter", "buffer", "setting", "generator", "tensor", "method", "hook")
_MOST_TRIED_ALONE = 6


def differing_attributes(a: ModelState, b: ModelState, round_to: str | None = None) -> list[AttributePair]:
    pairs = []
    for path in {**a.attributes, **b.attributes}:
        pair = AttributePair(a.attributes.get(path), b.attributes.get(path))
        if pair.a and pair.b:
            differs = pair.a.inference != pair.b.inference or not same_tree(
                pair.a.read(round_to), pair.b.read(round_to)
            )
        else:  # an attribute that only one has means something only to the same class
            same_class = a.layer_types.get(pair.attribute.module) == b.layer_types.get(pair.attribute.module)
            differs = same_class and pair.attribute.role != "hook"  # a scripted module has no place for hooks
        if differs:
            pairs.append(pair)
    return pairs


def blame_order(attribute: Attribute) -> tuple[bool, int]:
    """Where two attributes each explain a difference, the one that users set is named."""
    return attribute.name.rpartition(".")[2].startswith("_"), _BLAME_ORDER.index(attribute.role)


def smallest_cure(
    candidates: Sequence[AttributePair], cures: Callable[[list[AttributePair]], bool]
) -> list[AttributePair]:
    """A few of the candidates that suffice, earlier ones preferred; empty if none were found."""
    everything = list(candidates)
    if not everything:
        return []
    if cures(everything):
        return _narrowed([], everything, cures)
    # One ill-fitting value can spoil the lot.
    tensors = [pair for pair in everything if pair.attribute.holds_tensors and pair.a and pair.b]
    if 1 < len(tensors) < len(everything) and cures(tensors):
        return _narrowed([], tensors, cures)
    alone = everything[:_MOST_TRIED_ALONE] if len(everything) > 1 else []
    return next(([pair] for pair in alone if cures([pair])), [])


def _narrowed(kept: list[T], needed: list[T], cures: Callable[[list[T]], bool], budget: int = 5) -> list[T]:
    """Halve `needed`, which cures together with `kept`. `budget` bounds the work when all of it matters."""
    if len(needed) == 1 or budget <= 0:
        return needed
    first, second = needed[: len(needed) // 2], needed[len(needed) // 2 :]
    for half in (first, second):
        if cures(kept + half):
            return _narrowed(kept, half, cures, budget)
    second = _narrowed(kept + first, second, cures, budget - 2)
    return _narrowed(kept + second, first, cures, budget - 2) + second
