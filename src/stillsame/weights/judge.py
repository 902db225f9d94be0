"""The `weights` check. `same` means: each tensor is there, under its name, equal or a cast apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace

from stillsame.comparison.result import Result
from stillsame.core.tensors import Checkpoint
from stillsame.core.values import unit_roundoff
from stillsame.report import Finding, Status
from stillsame.report.exhibit import Exhibit
from stillsame.weights.casts import fits
from stillsame.weights.changes import Changes, change_findings, changes_in
from stillsame.weights.layouts import SIDES, and_more, finding, layout_findings, named
from stillsame.weights.matching import Matching, Pair, matched
from stillsame.weights.relations import relation
from stillsame.weights.underflow import Cast, Loss, casts_in, loss_findings, losses_in
from stillsame.wording import count, listing, scientific

_ONLY_WEIGHTS = (
    "Only weights were compared. No model was run, so other code, settings or a tokenizer can still give "
    "different outputs. To run a checkpoint, write model.py:build,weights=FILE."
)


def judge(a: Checkpoint, b: Checkpoint, tolerance: float | None) -> Result:
    found = matched(a, b)
    changes = changes_in(found.named, tolerance)
    widened, casts = _take_widened(changes, a, b)
    losses = losses_in([*casts_in(found), *casts], tolerance)
    broken, loose = _ties(found)
    compared = len(found.named) + len(found.swapped)
    findings = [*layout_findings(found), *broken, *change_findings(changes, compared, tolerance)]
    findings += loss_findings(losses)
    findings.sort(key=lambda finding: finding.kind != "non-finite")
    gaps = {pair.key: pair.difference.relative for pair in found.named if pair.difference}
    gaps |= {pair.key_b: 1.0 for pair in found.swapped}
    if findings and any(gaps.values()):
        findings[0] = replace(findings[0], exhibit=Exhibit(None, None, in_float64=False, weights=gaps))
    notes = [_ONLY_WEIGHTS, *a.notes, *b.notes, *found.notes, *widened, *loose, *_remarks(found, losses)]
    status, reason = _status(found, changes, tolerance, cast=bool(widened))
    if findings and status != "inconclusive":
        status = "differs"
    return Result(status, reason, findings, notes)


def _status(found: Matching, changes: Changes, tolerance: float | None, *, cast: bool) -> tuple[Status, str]:
    if found.unreadable:
        return "inconclusive", f"one side has no values for {named(found.unreadable)}, as on the meta device"
    if not (found.named or found.renamed or found.swapped or any(found.fused)):
        return "inconclusive", "the two have no tensor in common, by name or by value"
    agreeing = [pair for pair in found.named if pair.difference and pair.difference.agrees]
    casts = sum(pair.a.dtype != pair.b.dtype for pair in agreeing)
    counts = {"equal": len(agreeing) - casts, "a cast apart": casts}
    if changes.tolerated:
        largest = scientific(max(measured.relative for _, measured in changes.tolerated))
        counts[f"within the tolerance of {tolerance:g} (at most {largest})"] = len(changes.tolerated)
    parts = [f"{number:,} {what}" for what, number in counts.items() if number]
    shared = count(len(found.named) + len(found.swapped), "tensor")
    rounded = cast or changes.tolerated or any(p.difference and p.difference.changed for p in agreeing)
    return (
        "rounding" if rounded else "identical",
        f"{shared} in both by name: {listing(parts) or 'none equal'}",
    )


def _take_widened(changes: Changes, a: Checkpoint, b: Checkpoint) -> tuple[list[str], list[Cast]]:
    """A side that was widened as it loaded is a cast, if all of it fits the narrow dtype."""
    notes, casts = [], []
    for name, dtype in list(changes.through):
        side = a if name == "a" else b
        if side.widened and all(fits(tensor, dtype) for tensor in side.tensors.values() if tensor.is_float):
            pairs = changes.through.pop((name, dtype))
            for pair in pairs:
                gap = pair.difference.relative if pair.difference else None
                casts.append(Cast(pair.key, pair.b if name == "a" else pair.a, name, dtype, gap))
            number = count(len(pairs), "tensor")
            notes.append(f"{name} was loaded from {dtype} weights, so {number} are a cast apart.")
    return notes, casts


def _ties(found: Matching) -> tuple[list[Finding], list[str]]:
    """Loading undoes no tie, so a lost one matters only once the tensors have other values."""
    broken: list[tuple[str, Pair, Pair]] = []
    notes = []
    for tied, other in SIDES:
        firsts: dict[Hashable, Pair] = {}
        loose = []
        for pair in found.named:
            own, theirs = getattr(pair, tied), getattr(pair, other)
            first = pair if own.identity is None else firsts.setdefault(own.identity, pair)
            if first is pair or (theirs.identity and theirs.identity == getattr(first, other).identity):
                continue
            if relation(theirs, getattr(first, other)):
                loose.append(f"{pair.key} to {first.key}")
            else:
                broken.append((tied, pair, first))
        if loose:
            notes.append(f"{tied} ties {listing(loose, 2)}, where {other} holds separate copies.")
    if not broken:
        return [], notes
    tied, pair, first = broken[0]
    return [
        finding(
            [pair.key for _, pair, _ in broken],
            kind="tie-changed",
            message=f"{tied} ties it to {first.key}, but on the other side the two have different values"
            + and_more(broken),
            fix="Tie them on both sides or on neither: a model that ties them keeps the one loaded last.",
        )
    ], notes


def _remarks(found: Matching, losses: list[Loss]) -> Iterator[str]:
    if found.saved_once:
        yield (
            f"One side lacks {named(found.saved_once)}, which the other ties to a tensor that both have. "
            "A file may hold tied weights once."
        )
    if found.ignored:
        yield f"The model declares that it skips {named(found.ignored)} when it loads, so they were left out."
    measured = [(pair, pair.difference) for pair in found.named if pair.difference]
    dtypes = Counter((p.a.dtype, p.b.dtype) for p in (*found.named, *found.renamed) if p.a.dtype != p.b.dtype)
    if dtypes:
        parts = (f"{a} in a is {b} in b ({count(number, 'tensor')})" for (a, b), number in dtypes.items())
        yield f"The dtypes differ: {listing(parts, 3)}. A cast's usual error counts as rounding."
    reported = {loss.cast.key for loss in losses}
    if tiny := [
        pair.key
        for pair, gap in measured
        if pair.key not in reported
        and gap.agrees
        and gap.relative > 4 * max(map(unit_roundoff, (pair.a.dtype, pair.b.dtype)))
    ]:
        yield f"The values of {named(tiny)} are too small for the narrower dtype, which lost more digits."
    if keys := [pair.key for pair, gap in measured if gap.non_finite_in_both]:
        yield f"Both sides have NaN or infinity, in the same places, in {named(keys)}."
