"""Relations in which each value stays in its place: a factor, an offset, a sign, a clamp."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from stillsame.comparison.clues.relation import MOST_LEFT, Pair, Relation, index_name, is_slight
from stillsame.core import fits
from stillsame.core.fits import Axes, Floats

# So many values must be left over once the fitted numbers are spent, as a line goes through any two points.
_FEWEST_SPARE = 4
AS_A_BIAS = ", as if the bias differed"


def whole(pair: Pair) -> Relation | None:
    """One factor and one offset for all values."""
    everything = tuple(range(pair.x.ndim))
    for scale, shift in _lines(pair, everything):
        x, left = pair.x[pair.counts], (pair.y - scale * pair.x - shift)[pair.counts]
        error = 4 * float(left.std()) + 1e-12 * float(np.abs(pair.y).max())
        factor = fits.shortest(scale.item(), error / float(x.std()))
        offset = fits.shortest(shift.item(), error)
        if (factor, offset) == (1, 0):  # too small a change to be rounded
            factor, offset = scale.item(), shift.item()
        if (factor, offset) == (-1, 0):
            advice = "Look for a minus sign, or a subtraction with its operands swapped."
            return Relation("sign", "is that of {a} with the opposite sign", advice, {"factor": -1.0})
        advice = (
            f"Look for a factor of {factor:.7g} in {{b}}, or of {1 / factor:.7g} in {{a}}" if factor else ""
        )
        if not factor:
            words, advice = f"is {offset:.7g} everywhere", "Look for weights or a mask of zeros in {b}."
            return Relation("constant", words, advice, {"offset": offset})
        if not offset:
            advice += ", such as a scale that is applied twice or left out."
        else:
            advice = f"{advice}, and" if factor != 1 else "Look"
            advice += f" for the constant {offset:.7g} that only one side adds."
        words = f"is {line_in_words(factor, offset, 'that of {a}')}"
        return Relation(
            "factor" if factor != 1 else "offset", words, advice, {"factor": factor, "offset": offset}
        )
    return None


def line_in_words(factor: float, offset: float, what: str) -> str:
    return f"{factor:.7g} times " * (factor != 1) + what + f" plus {offset:.7g}" * (offset != 0)


def clamped(pair: Pair) -> Relation | None:
    x, y = pair.x[pair.counts], pair.y[pair.counts]
    for wide, narrow, name in ((x, y, "{b}"), (y, x, "{a}")):
        low, high = narrow.min(), narrow.max()
        inside = np.count_nonzero((wide > low) & (wide < high))
        left, gap = np.abs(wide.clip(low, high) - narrow), np.abs(wide - narrow)
        cut = [("below", low, wide < low - left.max()), ("above", high, wide > high + left.max())]
        # One value that is cut off is only an extreme that differs.
        ends = [f"{word} {end:.6g}" for word, end, beyond in cut if np.count_nonzero(beyond) > 1]
        if (
            ends
            and inside >= _FEWEST_SPARE
            and left.sum() <= MOST_LEFT * gap.sum()
            and is_slight(left, narrow)
        ):
            words = f"is that of {{a}}, except that {name} cuts off the values {' and '.join(ends)}"
            return Relation("clamped", words, f"Look for a clamp or a ReLU that only {name} has.")
    return None


def in_groups(pair: Pair) -> Relation | None:
    """A factor or an offset for each channel, position or row."""
    ndim = pair.x.ndim
    singles = [(axis,) for axis in dict.fromkeys([ndim - 1, *range(1, ndim), 0])]
    wider = [tuple(range(ndim - 1)), tuple(range(1, ndim))] * (ndim > 2) + [(0, 1)] * (ndim > 3)
    for own in (*singles, *wider) if ndim > 1 else ():
        for scale, shift in _lines(pair, tuple(axis for axis in range(ndim) if axis not in own)):
            return _group_relation(pair, own, scale, shift)
    return None


def _group_relation(pair: Pair, own: Axes, scale: Floats, shift: Floats) -> Relation:
    ndim = pair.x.ndim
    # The last axis of four holds channels too, where they come last.
    of_channels = own == (ndim - 1,) or (own == (1,) and ndim > 3)
    name = "channel" if of_channels else index_name(own[0], ndim) if len(own) == 1 else "position"
    each = f"for each {name} ({f'axis {own[0]}' if len(own) == 1 else f'axes {own}'})"
    used = pair.counts.any(tuple(axis for axis in range(ndim) if axis not in own), keepdims=True)
    digits = 4 if np.ptp(scale[used]) > 1e-2 * np.abs(scale).max() or (scale == 1).all() else 8
    factors, offsets = (
        f"from {v[used].min():.{digits}g} to {v[used].max():.{digits}g}" for v in (scale, shift)
    )
    facts = {"axes": list(own)}
    if (scale == 1).all():
        words = f"is that of {{a}} plus one offset {each}, {offsets}"
        if not of_channels:
            advice = "Look for a mean, a mask or a table of positions that only one side adds or subtracts."
            return Relation(f"{name}-offset", words, advice, facts, shift.ravel() if len(own) == 1 else None)
        advice = "Give both sides the same bias here, or the same mean if a normalisation subtracts one."
        return Relation("channel-offset", f"{words}{AS_A_BIAS}", advice, facts, shift.ravel())
    advice = "Look at how it normalises: the epsilon, the count that it divides by, and the axes."
    if of_channels:
        advice = "Give both sides the same scale for each channel: a norm's weight, variance and epsilon."
    words = f"is that of {{a}} times one factor {each}, {factors}"
    return Relation(
        f"{name}-factor", words + f", plus an offset {offsets}" * bool(shift.any()), advice, facts
    )


def _lines(pair: Pair, over: Axes) -> Iterator[tuple[Floats, Floats]]:
    """Of an offset, a factor, and both, those that fit. Each number is shared along the axes `over`."""
    x, y, counts = pair.x, pair.y, pair.counts
    values, groups = int(counts.sum()), int(counts.any(over).sum())
    # Values that hardly vary within a group are mapped by some line whatever made them.
    spread = np.linalg.norm((x - fits.mean(x, over, counts))[counts]) / (np.linalg.norm(x) or 1)
    if spread < MOST_LEFT or values - groups < max(_FEWEST_SPARE, groups / 2):
        return
    offset = fits.mean(y - x, over, counts)
    lines = [(np.ones_like(offset), offset), (fits.factor(x, y, over, counts), np.zeros_like(offset))]
    if values - 2 * groups >= max(_FEWEST_SPARE, groups):
        lines.append(fits.line(x, y, over, counts))
    yield from (line for line in lines if pair.fits(line[0] * x + line[1], MOST_LEFT * float(spread)))
