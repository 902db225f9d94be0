"""`resume`: training goes on after a checkpoint as if it had never stopped."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stillsame.checks.resume import findings
from stillsame.checks.resume.findings import FirstDifference
from stillsame.checks.resume.runs import LOSS, Loop, Results, Resumed
from stillsame.comparison.noise import FLOAT32_UNIT, ROUNDING_SLACK
from stillsame.comparison.result import Result
from stillsame.core.gap import measure
from stillsame.core.progress import announce
from stillsame.core.values import Array, Tree
from stillsame.wording import count, listing

# Kernels that add up in any order stay far below this over a few steps. Unseeded draws do not.
_MOST_NOISE = 1e-3
_MOST_SUSPECTS = 24


def run(loop: Loop) -> Result:
    loop.require_new_objects()
    result = _compared(loop)
    if result.agrees and not loop.learns_before_break():
        why = f"no weight had changed when it was saved, after step {loop.break_at}; give more steps"
        return Result("inconclusive", why)
    return result


def _compared(loop: Loop) -> Result:
    announce("training without a break")
    at_break, *unbroken = loop.unbroken()
    if not any(tree for results in unbroken for tree in results.values()):
        return Result("inconclusive", "step returned no loss, and the state holds no model or optimizer")
    if not _has_a_number(at_break[LOSS]):
        why = f"the loss is NaN by step {loop.break_at}, so any checkpoint would give the same results"
        return Result("inconclusive", why)
    announce("training through a checkpoint")
    resumed = loop.resumed()
    if resumed.error is not None:
        return Result("differs", findings=[findings.raised(*resumed.error)])
    if _divergence([at_break, *unbroken], [resumed.before_break, *resumed.steps], 0, 0) is None:
        return Result("identical", _coverage(loop), notes=_unshown(resumed))
    again = loop.unbroken()
    if own := _divergence([at_break, *unbroken], again, loop.break_at - 1, _MOST_NOISE):
        return Result("differs", findings=[findings.unrepeatable(own)])
    noise = max((gap for x, y in zip(unbroken, again[1:], strict=True) for _, gap in _gaps(x, y)), default=0)
    search = _CauseSearch(loop, unbroken, ROUNDING_SLACK * max(noise, FLOAT32_UNIT))
    divergence = search.divergence(resumed)
    if divergence is None:
        return Result("rounding", _coverage(loop), notes=_unshown(resumed))
    cure = search.cure(resumed)
    found = [findings.lost(name, resumed.lost[name], divergence, others=len(cure) - 1) for name in cure]
    return Result("differs", findings=found or [findings.uncured(resumed, divergence)])


def _has_a_number(loss: Tree) -> bool:
    """True also if the step returns no loss."""
    values = [
        leaf.data for leaf in loss.values() if isinstance(leaf, Array) and leaf.inexact and leaf.data.size
    ]
    return not values or not all(np.isnan(data).all() for data in values)


@dataclass(frozen=True)
class _CauseSearch:
    loop: Loop
    unbroken: list[Results]
    allowed: float

    def divergence(self, run: Resumed) -> FirstDifference | None:
        return _divergence(self.unbroken, run.steps, self.loop.break_at, self.allowed)

    def cure(self, run: Resumed) -> list[str]:
        """The fewest lost parts that close the gap when restored. Plain values, mostly logs, come last."""
        likely = [name for name, lost in run.lost.items() if lost.sort != "value"]
        everything = [*likely, *(name for name in run.lost if name not in likely)][:_MOST_SUSPECTS]
        needed = next((some for some in (likely, everything) if some and self._cures(some)), [])
        for name in reversed(needed.copy()):
            if (fewer := [other for other in needed if other != name]) and self._cures(fewer):
                needed = fewer
        return needed

    def _cures(self, names: list[str]) -> bool:
        announce(f"restoring {listing(names, limit=2)}")
        run = self.loop.resumed(names)
        return run.error is None and self.divergence(run) is None


def _divergence(a: list[Results], b: list[Results], done: int, allowed: float) -> FirstDifference | None:
    """Where two runs first differ. `done`: the steps before these."""
    for number, (x, y) in enumerate(zip(a, b, strict=True), done + 1):
        for name, gap in _gaps(x, y):
            if gap > allowed or math.isnan(gap):
                return FirstDifference(number, name, gap)
    return None


def _gaps(a: Results, b: Results) -> Iterator[tuple[str, float]]:
    for name in (name for name in a if name in b):
        # A list that grows, such as one of losses, is a log.
        if name == LOSS or len(a[name]) == len(b[name]) or not all(path[:1] == "[" for path in a[name]):
            yield name, _gap(a[name], b[name])


def _gap(a: Tree, b: Tree) -> float:
    """Tensors count as one vector, since a moment that is zero in theory has no size of its own."""
    if a.keys() != b.keys():
        return math.inf
    gaps = {path: measure(leaf, b[path]) for path, leaf in a.items()}
    tensors = [
        path for path, leaf in a.items() if isinstance(leaf, Array) and leaf.inexact and leaf.data.ndim
    ]
    distance = math.hypot(*(gaps[path].distance for path in tensors))
    scale = math.hypot(*(gaps[path].scale for path in tensors))
    others = (gap.relative for path, gap in gaps.items() if path not in tensors)
    return max(distance / scale if scale else distance, *others, 0.0)


def _coverage(loop: Loop) -> str:
    return f"saved after step {loop.break_at}, and followed for {count(loop.steps - loop.break_at, 'step')}"


def _unshown(run: Resumed) -> list[str]:
    names = [
        name for name, lost in run.lost.items() if lost.sort in ("value", "generator") and "." not in name
    ]
    return (
        [f"The checkpoint does not restore {listing(names)}, to no effect in these steps."] if names else []
    )
