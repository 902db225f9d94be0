"""`cost` in `compare`: the two sides timed in pairs, so that a busy machine slows both alike."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import Timed, frozen
from stillsame.core.progress import announce
from stillsame.report import Finding

Times = dict[str, float]
_Clock = Callable[[bool], Times]

_CONFIDENCE = 0.99
_WARM_UP = 2
_FEWEST_PAIRS, _MOST_PAIRS, _LAYER_PAIRS = 12, 400, 11
_SECONDS = 10


@dataclass(frozen=True)
class _Ratio:
    """Of b's time to a's: the median, and its confidence interval."""

    middle: float
    low: float
    high: float

    @classmethod
    def of(cls, ratios: list[float]) -> _Ratio:
        """By the sign test, which asks nothing of the distribution: timings have long tails."""
        ordered, size = sorted(ratios), len(ratios)
        outside, ways = 0, 1
        while (ways := ways + math.comb(size, outside + 1)) <= 2**size * (1 - _CONFIDENCE) / 2:
            outside += 1
        return cls(median(ordered), ordered[outside], ordered[-1 - outside])


def timed(a: Side, b: Side, budget: float | None) -> Result:
    """`budget`: how much longer `b` may take, as a share of `a`'s time."""
    if a.native.failure or b.native.failure:
        return Result("inconclusive", "a model that raises has no time")
    clocks = _clock(a), _clock(b)
    announce("timing both models")
    warm = [_pair(clocks, number, layers=False) for number in range(_WARM_UP)][-1]
    # The count is fixed in advance: stopping once the interval looks good would narrow it falsely.
    wanted = round(_SECONDS / max(warm[0][""] + warm[1][""], 1e-9))
    pairs = [_pair(clocks, n, layers=False) for n in range(min(max(wanted, _FEWEST_PAIRS), _MOST_PAIRS))]
    ratio = _Ratio.of([y[""] / x[""] for x, y in pairs])
    seconds = [median(pair[side][""] for pair in pairs) for side in (0, 1)]
    words = (
        f"b takes {ratio.middle:.2f} times as long as a ({_CONFIDENCE:.0%} interval {ratio.low:.2f} to "
        f"{ratio.high:.2f}; {_ms(seconds[1])} against {_ms(seconds[0])}, {len(pairs)} pairs)"
    )
    where, added = _slowed_most(clocks) if ratio.low > 1 else (None, 0.0)
    if where is not None:
        words += f"; {where or 'the top level'} slowed most, by {_ms(added)}"
    if budget is None:
        return Result(
            "skipped", "timed only; pass --timing-budget to fail on a slowdown", notes=[f"{words}."]
        )
    if ratio.high <= 1 + budget:
        return Result("rounding", f"within the budget of {budget:.0%}: {words}")
    if ratio.low <= 1 + budget:
        return Result("inconclusive", f"the budget of {budget:.0%} lies inside the interval: {words}")
    finding = Finding(
        check="cost",
        kind="slower",
        where=where,
        message=f"over the budget of {budget:.0%}: {words}",
        evidence={
            "when": "in speed",
            "ratio": ratio.middle,
            "interval": [ratio.low, ratio.high],
            "pairs": len(pairs),
            **dict(zip("ab", seconds, strict=True)),
        },
        fix="Profile that layer. `check` with the cost check names set-up work that recurs on every call.",
    )
    return Result("differs", findings=[finding])


def _clock(side: Side) -> _Clock:
    runner = frozen(side.runner) if side.native.changed_state else side.runner
    if isinstance(runner, Timed):
        return lambda layers: runner.seconds(side.inputs, layers=layers)

    def whole_run(layers: bool) -> Times:
        start = perf_counter()
        side.runner.run(side.inputs)
        return {"": perf_counter() - start}

    return whole_run


def _pair(clocks: tuple[_Clock, _Clock], number: int, *, layers: bool) -> tuple[Times, Times]:
    """The sides take turns to go first, since the second finds warmer caches."""
    times = {side: clocks[side](layers) for side in ((0, 1) if number % 2 else (1, 0))}
    return times[0], times[1]


def _slowed_most(clocks: tuple[_Clock, _Clock]) -> tuple[str | None, float]:
    pairs = [_pair(clocks, number, layers=True) for number in range(_LAYER_PAIRS)]
    shared = pairs[0][0].keys() & pairs[0][1].keys()
    if shared == {""}:
        return None, 0.0
    folded = [(_folded(x, shared), _folded(y, shared)) for x, y in pairs]
    added = {path: median(y[path] - x[path] for x, y in folded) for path in sorted(shared)}
    where = max(added, key=added.__getitem__)
    return (where, added[where]) if added[where] > 0 else (None, 0.0)


def _folded(times: Times, shared: set[str]) -> Times:
    """The time of a layer that only one side has goes to the nearest one around it that both have."""
    folded = dict.fromkeys(shared, 0.0)
    for path, seconds in times.items():
        while path not in shared:
            path = path.rpartition(".")[0]
        folded[path] += seconds
    return folded


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"
