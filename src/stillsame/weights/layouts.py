"""Words the findings about keys, shapes and order: one for each kind, however many tensors it has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from stillsame.report import Finding
from stillsame.weights.keys import patterns
from stillsame.weights.matching import Matching, Pair
from stillsame.weights.outliers import Outlier, among_fused, among_renamed
from stillsame.weights.relations import Relation
from stillsame.wording import count, listing

CHECK = "weights"
SIDES = (("a", "b"), ("b", "a"))
"""Each side, with the other."""


def finding(keys: Sequence[str], *, kind: str, message: str, fix: str, **evidence: Any) -> Finding:
    """It is confirmed if it has a `proof`. It lists every key, so that `accept` must cover each."""
    if keys[1:]:
        evidence["also_at"] = list(keys[1:])
    return Finding(
        check=CHECK,
        kind=kind,
        where=keys[0],
        message=message,
        confirmed="proof" in evidence,
        evidence=evidence,
        fix=fix,
    )


def and_more(items: Sequence[object]) -> str:
    return f"; likewise {count(len(items) - 1, 'more tensor')}" if items[1:] else ""


def named(keys: Sequence[str]) -> str:
    return listing(patterns(keys), limit=4)


def layout_findings(found: Matching) -> Iterator[Finding]:
    yield from _alone(found)
    if pairs := found.renamed:
        odd = among_renamed(pairs)
        yield from _outliers(odd)
        key_b, more = _first_regular([pair.key_b for pair in pairs], odd)
        yield finding(
            [pair.key for pair in pairs],
            kind="renamed-keys",
            message=f"{next(pair.key for pair in pairs if pair.key_b == key_b)} is named {key_b} in b{more}",
            fix="Rename the keys before loading: load_state_dict(strict=False) would skip them in silence.",
            proof=_proof(
                "matched by value", [side for pair in pairs for side in (pair.a.dtype, pair.b.dtype)]
            ),
            names={pair.key: pair.key_b for pair in pairs},
        )
    if pairs := found.swapped:
        yield finding(
            [pair.key_b for pair in pairs],
            kind="swapped-weights",
            message=f"b's {pairs[0].key_b} has the values of a's {pairs[0].key}{and_more(pairs)}",
            fix="Check how the code that wrote b maps names, and whether it ties weights that a does not.",
            proof="every value is equal to that other tensor's, or is its cast",
            values_of={pair.key_b: pair.key for pair in pairs},
        )
    yield from _fused(found)
    yield from _reordered([*found.named, *found.renamed])


def _outliers(found: list[Outlier]) -> Iterator[Finding]:
    """Of a kind of their own, so that accepting the new names or layout does not accept them."""
    if found:
        others = [outlier.key for outlier in found[1:]]
        more = (
            f"; {named(others)} {'do' if others[1:] else 'does'} not fit the pattern either" if others else ""
        )
        yield finding(
            [outlier.key for outlier in found],
            kind="swapped-weights",
            message=found[0].message + more,
            fix="Check how the conversion maps these tensors. If the model expects them so, accept this too.",
        )


def _first_regular(keys: list[str], outliers: list[Outlier]) -> tuple[str, str]:
    """A key to show as the example, and the words for the others."""
    odd = {outlier.key for outlier in outliers}
    regular = [key for key in keys if key not in odd] or keys[:1]
    apart = len(keys) - len(regular)
    return regular[0], and_more(regular) + (f"; {apart:,} more in a different way" if apart else "")


def _proof(undone: str, dtypes: Sequence[str]) -> str:
    cast = dtypes[::2] != dtypes[1::2]
    return f"{undone}, every value is equal{' or a cast apart' if cast else ''}"


def _alone(found: Matching) -> Iterator[Finding]:
    for number, (has, lacks) in enumerate(SIDES):
        if not (keys := list(found.alone[number])):
            continue
        size = count(sum(tensor.size for tensor in found.alone[number].values()), "value")
        message = f"only {has} has {named(keys)} ({count(len(keys), 'tensor')}, {size})"
        fix = f"If {lacks} should have them too, save its whole state_dict, from the same model class."
        if copies := found.copies[number]:
            key, original = next(iter(copies.items()))
            message += (
                f"; {key} is a copy of {original}, so {lacks} loses nothing by it if the model ties them"
            )
        elif all(found.alone):
            fix += " A tensor that was both renamed and changed cannot be matched."
        if has == "a":
            yield finding(keys, kind="missing-keys", message=message, fix=fix)
        else:
            yield finding(keys, kind="unexpected-keys", message=message, fix=fix)


def _fused(found: Matching) -> Iterator[Finding]:
    proof = "cut apart, every value is equal or a cast apart"
    for fusions, (whole, split) in zip(found.fused, SIDES, strict=True):
        if not fusions:
            continue
        odd = among_fused(fusions, whole, split)
        yield from _outliers(odd)
        key, more = _first_regular(list(fusions), odd)
        first = fusions[key]
        words: dict[str, Any] = {
            "message": f"{whole}'s {key} is {split}'s {listing(first.parts, 4)}, {first.how}{more}",
            "fix": "Load each into a model with its layout, and check that it reads the parts in this order.",
            "proof": proof,
            "parts": {name: fusion.parts for name, fusion in fusions.items()},
        }
        if whole == "a":
            yield finding(list(fusions), kind="split-weights", **words)
        else:
            yield finding([part for f in fusions.values() for part in f.parts], kind="fused-weights", **words)


def _reordered(pairs: list[Pair]) -> Iterator[Finding]:
    groups: dict[str, list[tuple[Pair, Relation]]] = {}
    for pair in pairs:
        if pair.layout is not None:
            groups.setdefault(pair.layout.how, []).append((pair, pair.layout))
    for how, group in groups.items():
        (first, layout), keys = group[0], [pair.key for pair, _ in group]
        dtypes = [dtype for pair, _ in group for dtype in (pair.a.dtype, pair.b.dtype)]
        if how == "transposed":
            axes = "" if len(layout.axes) == 2 else f" to the axes {list(layout.axes)}"
            yield finding(
                keys,
                kind="transposed-weights",
                message=f"it is transposed{axes} in b{_shapes(first)}{and_more(keys)}",
                fix="Transpose it once when converting, unless b's model expects this layout.",
                proof=_proof("transposed back", dtypes),
            )
        elif how == "permuted":
            yield finding(
                keys,
                kind="permuted-weights",
                message=_permutation(layout, len(first.a.shape)) + and_more(keys),
                fix="Restore the order, unless b's model or the next layer's weights expect the new one.",
                proof=_proof("put back in order", dtypes),
            )
        else:
            turned = first.a.shape == first.b.shape[::-1] and 1 not in first.a.shape
            yield finding(
                keys,
                kind="reshaped-weights",
                message=f"it is reshaped{', not transposed,' if turned else ''} in b{_shapes(first)}"
                + and_more(keys),
                fix="Use .T or permute where axes are to change places: a reshape only relabels them."
                if turned
                else "Reshape it before loading, unless b's model expects this shape.",
                proof=_proof("reshaped back", dtypes),
            )


def _shapes(pair: Pair) -> str:
    return "" if pair.a.shape == pair.b.shape else f", from {list(pair.a.shape)} to {list(pair.b.shape)}"


def _permutation(layout: Relation, axes: int) -> str:
    parts = []
    for axis, order in layout.orders.items():
        noun = "value" if axes == 1 else ("row", "column")[axis] if axis < 2 else f"axis {axis} slice"
        moved = [(place, source) for place, source in enumerate(order.tolist()) if place != source]
        parts.append(
            f"{len(moved):,} of {count(len(order), noun)} (its {noun} {moved[0][0]} is a's {moved[0][1]})"
        )
    return f"b has {listing(parts)} in a different order"
