"""Judges the tensors that both sides have under one name, and that hold other values."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from stillsame.core.progress import announce
from stillsame.core.tensors import LazyTensor
from stillsame.report import Finding
from stillsame.weights.casts import passed_through
from stillsame.weights.difference import Difference, difference
from stillsame.weights.layouts import and_more, finding, named
from stillsame.weights.matching import Pair
from stillsame.weights.updates import LowRank, changed_rows, low_rank, worst_row
from stillsame.wording import count, listing, scientific

Measured = tuple[Pair, Difference]


@dataclass
class Changes:
    moved: list[Measured] = field(default_factory=list)
    low_rank: list[tuple[Pair, Difference, LowRank]] = field(default_factory=list)
    through: dict[tuple[str, str], list[Pair]] = field(default_factory=dict)
    """By the side that was cast to a narrower dtype and back, and that dtype."""
    non_finite: list[Measured] = field(default_factory=list)
    resized: list[tuple[Pair, bool]] = field(default_factory=list)
    """With whether the rows that both have are equal."""
    retyped: list[Pair] = field(default_factory=list)
    tolerated: list[Measured] = field(default_factory=list)


def changes_in(pairs: list[Pair], tolerance: float | None) -> Changes:
    changes, left = Changes(), [pair for pair in pairs if not pair.explained]
    for number, pair in enumerate(left):
        announce("measuring the changes", number, len(left))
        if pair.difference is None:
            cut = _common_rows(pair)
            changes.resized.append((pair, cut is not None and cut.explained))
            if cut is None:
                continue
            pair = cut  # so that accepting the new size hides no change in the old rows
        found = pair.difference
        assert found is not None
        if any(found.non_finite):
            changes.non_finite.append((pair, found))
        if found.beyond_cast:
            _sort(pair, found, tolerance, changes)
    return changes


def _common_rows(pair: Pair) -> Pair | None:
    a, b = pair.a, pair.b
    if not (a.size and b.size and a.shape and b.shape) or a.shape[1:] != b.shape[1:]:
        return None
    a, b = (LazyTensor(min(a.shape, b.shape), side.dtype, side.read) for side in (a, b))
    return Pair(pair.key, pair.key_b, a, b, difference(a, b))


def _sort(pair: Pair, found: Difference, tolerance: float | None, changes: Changes) -> None:
    a, b = pair.a, pair.b
    if a.is_float != b.is_float:
        changes.retyped.append(pair)
    elif tolerance is not None and a.is_float and found.relative <= tolerance >= worst_row(a, b):
        changes.tolerated.append((pair, found))
    elif dtype := passed_through(a, b):
        changes.through.setdefault(("b", dtype), []).append(pair)
    elif dtype := passed_through(b, a):
        changes.through.setdefault(("a", dtype), []).append(pair)
    elif not _few_rows(pair, found) and (update := low_rank(a, b, found)):
        changes.low_rank.append((pair, found, update))
    else:
        changes.moved.append((pair, found))


def _few_rows(pair: Pair, found: Difference) -> list[int]:
    """The rows that changed, if most did not. Such an update is of low rank too, which would say less."""
    if len(pair.a.shape) < 2 or 2 * found.changed > pair.a.size:
        return []
    rows = changed_rows(pair.a, pair.b)
    return rows if 2 * len(rows) <= pair.a.shape[0] else []


def change_findings(changes: Changes, compared: int, tolerance: float | None) -> Iterator[Finding]:
    if changes.non_finite:
        yield _non_finite(changes.non_finite)
    if changes.resized:
        (first, kept), keys = changes.resized[0], [pair.key for pair, _ in changes.resized]
        rows = f", and the first {min(first.a.shape, first.b.shape)[0]:,} rows are equal" if kept else ""
        yield finding(
            keys,
            kind="weight-shape",
            message=f"it is {list(first.a.shape)} in a and {list(first.b.shape)} in b{rows}{and_more(keys)}",
            fix="Build each model with the sizes of its own checkpoint, such as its vocabulary's.",
        )
    if pairs := changes.retyped:
        yield finding(
            [pair.key for pair in pairs],
            kind="dtype-changed",
            message=f"it is {pairs[0].a.dtype} in a and {pairs[0].b.dtype} in b, with different values"
            + and_more(pairs),
            fix="If one side is quantised, compare the two as models: its integers need its code.",
        )
    for (side, dtype), pairs in changes.through.items():
        held = pairs[0].a.dtype if side == "a" else pairs[0].b.dtype
        yield finding(
            [pair.key for pair in pairs],
            kind="precision-cast",
            message=f"{side} stores it as {held}, but with only the digits of {dtype}{and_more(pairs)}",
            fix=f"Save {side} from weights that were never cast to {dtype}, or accept this if it is meant.",
            proof=f"with the other side rounded to {dtype}, every value is equal",
        )
    if changes.low_rank:
        yield _low_rank(changes.low_rank, compared)
    if changes.moved:
        yield _moved(changes.moved, compared, tolerance)


def _non_finite(found: list[Measured]) -> Finding:
    pair, measured = found[0]
    number = int(measured.non_finite[1] > 0)
    side, tensor, other = ("b", pair.b, pair.a) if number else ("a", pair.a, pair.b)
    what = "NaN" if np.isnan(tensor.extremes).any() else "infinity"
    overflow = what == "infinity" and tensor.dtype == "float16" and np.abs(other.extremes).max() > 65504
    why = ", which are too large for float16" if overflow else ""
    return finding(
        [pair.key for pair, _ in found],
        kind="non-finite",
        message=f"{side} has {what} in {measured.non_finite[number]:,} of {count(tensor.size, 'value')}{why}"
        + and_more(found),
        fix="Keep this tensor in bfloat16 or float32."
        if overflow
        else f"Go back to an earlier checkpoint of {side}, and look for the step at which training diverged.",
        counts={pair.key: dict(zip("ab", measured.non_finite, strict=True)) for pair, measured in found},
    )


def _low_rank(found: list[tuple[Pair, Difference, LowRank]], compared: int) -> Finding:
    gaps = {pair.key: measured.relative for pair, measured, _ in found}
    ranks = Counter(update.rank for *_, update in found)
    rank = f"{min(ranks)}" if len(ranks) == 1 else f"{min(ranks)} to {max(ranks)}"
    left = max(update.left for *_, update in found)
    return finding(
        list(gaps),
        kind="low-rank-update",
        message=f"{len(gaps):,} of {count(compared, 'tensor')} moved by an update of rank {rank}, as a "
        f"merged LoRA adapter gives, {_by(gaps)}: {named(list(gaps))}",
        fix="If an adapter was merged on purpose, accept this to see whether all else is unchanged.",
        proof=f"with the update taken away, rounding is left: a relative gap of at most {scientific(left)}",
        gaps=gaps,
        ranks={pair.key: update.rank for pair, _, update in found},
    )


def _moved(found: list[Measured], compared: int, tolerance: float | None) -> Finding:
    # A step counter that doubled says less than any weight that moved.
    found = sorted(found, key=lambda item: (not item[0].a.is_float, -item[1].relative))
    gaps = {pair.key: measured.relative for pair, measured in found}
    of_floats = {pair.key: gaps[pair.key] for pair, _ in found if pair.a.is_float}
    (first, measured), keys = found[0], list(gaps)
    beyond = "" if tolerance is None else f" beyond the tolerance of {tolerance:g}, in whole or in a row"
    message = f"{len(keys):,} of {count(compared, 'tensor')} moved{beyond}, {_by(of_floats or gaps)}"
    if 1 < len(keys) < compared:
        message += f": {named(keys)}"
    if keys[1:]:
        message += "; this one moved most"
    if rows := _few_rows(first, measured):
        message += f", in only {count(len(rows), 'row')} of {first.a.shape[0]:,}: {listing(rows, 4)}"
    elif 2 * measured.changed < first.a.size:
        message += f", in only {measured.changed:,} of {count(first.a.size, 'value')}"
    return finding(
        keys,
        kind="weights-changed",
        message=message,
        fix="If they were trained on purpose, accept those that were meant to move, as in "
        "weights-changed:head.*, to see whether the rest stood still.",
        gaps=gaps,
    )


def _by(gaps: dict[str, float]) -> str:
    most = scientific(max(gaps.values()))
    if len(gaps) == 1:
        return f"by a relative gap of {most}"
    median = scientific(statistics.median(gaps.values()))
    return f"by a relative gap of {median} at the median and {most} at most"
