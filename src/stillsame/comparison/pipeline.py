"""Do two models give the same results on one batch? `compare` and every check ask it here.

The stages, in order. Each is paid for only if those before it left the answer open.

1. Run both sides untouched. If one raises, that is the finding (`failure.py`).
2. Hold the outputs' structure and dtypes against each other (`form.py`). Equal bits are `identical`.
3. Run both in float64, with their layers if the gap is large. A gap that goes, and was of an ordinary
   size, is rounding (`rules.py`, over the measurements of `live/`).
4. Try the quick proof: one attribute or activation whose undoing closes the gap (`locate.single_cause`).
5. Run each side again. A model that disagrees with itself gets no other side blamed.
6. Measure what rounding can explain: folded constants, near-ties, cancellation, casts (`rules.py`).
7. Find every place, by name and then by value, and undo each for the proof (`locate.every_cause`).
8. Put each fault into words (`causes/`).

`diff` takes steps 2, 3, 5 and 6 with the same rules, on evidence from two traces.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from stillsame.comparison import rules
from stillsame.comparison.causes.labels import A_AND_B, SideLabels
from stillsame.comparison.failure import failure_fault
from stillsame.comparison.live import LiveEvidence
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.shared_work import sharing
from stillsame.core.values import same_tree


def compare_sides(a: Side, b: Side, labels: SideLabels, tolerance: float | None) -> Result:
    return _compare(a, b, labels, tolerance, partial(self_disagreement, a, b, (labels.a, labels.b)))


def compare_steady_sides(
    a: Side, b: Side, labels: SideLabels = A_AND_B, tolerance: float | None = None
) -> Result:
    """Without stage 5, for sides that are known to repeat, or whose repeating is the question."""
    return _compare(a, b, labels, tolerance, None)


def _compare(
    a: Side, b: Side, labels: SideLabels, tolerance: float | None, rerun: Callable[[], Result | None] | None
) -> Result:
    try:
        with sharing():
            if failure := a.native.failure:
                return Result.of([replace(failure_fault(failure, a, None), side="a")], labels)
            if failure := b.native.failure:
                return Result.of([failure_fault(failure, b, a)], labels)
            return rules.judge(LiveEvidence(a, b, labels, rerun), tolerance)
    finally:
        a.forget()
        b.forget()


def self_disagreement(a: Side, b: Side, names: tuple[str, ...]) -> Result | None:
    """Where two runs differ, the named sides run again: they may not even agree with themselves."""
    if not _results_differ(a, b):
        return None
    for side, name in zip((a, b), names, strict=False):
        again = Side(side.runner, side.inputs)
        if not again.native.failure and not _results_differ(side, again):
            continue
        when = f"between two runs of {name}"
        labels = SideLabels("repeat", "same-run", "the first run", "the second run", when)
        if findings := compare_steady_sides(side, again, labels).findings:
            return Result("inconclusive", f"{name} disagrees with itself", findings)
    return None


def _results_differ(a: Side, b: Side) -> bool:
    return not (a.native.failure or b.native.failure or same_tree(a.native.outputs, b.native.outputs))
