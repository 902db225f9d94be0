"""For a change made on purpose, such as a cast or quantisation: which layers add the most error."""

from __future__ import annotations

import math
from typing import Any

from stillsame.comparison.by_name.experiment import reference_values
from stillsame.comparison.side import Side
from stillsame.core.alignment import align_by_name
from stillsame.core.padding import Padding
from stillsame.core.runner import NATIVE, Edits, Plan
from stillsame.core.values import paired_paths

_MOST_LISTED = 10


def added_errors(a: Side, b: Side, padding: Padding) -> list[dict[str, Any]]:
    """Each innermost matched layer of `b` is fed the inputs that it has in `a`, so its gap is its own."""
    reference = a.baseline(NATIVE, layers=True)
    pairs = align_by_name(reference, b.baseline(NATIVE, layers=True)).walk()
    innermost = [pair for pair in pairs if not pair.children and pair.a.key.path]
    feed = {pair.b.key: reference_values(pair, "inputs") for pair in innermost}
    fed = b.run(Plan(layers=True, edits=Edits(feed=feed))).calls()
    errors: dict[str, float] = {}
    for pair in (pair for pair in innermost if pair.b.key in fed):
        x, y = pair.a.outputs or {}, fed[pair.b.key].outputs or {}
        for gap in (padding.gap(x[path], y[other]).relative for path, other in paired_paths(x, y)):
            if 0 < gap < math.inf:
                errors[pair.a.key.path] = max(errors.get(pair.a.key.path, 0.0), gap)
    ranked = sorted(errors, key=errors.__getitem__, reverse=True)
    return [{"where": path, "error": errors[path]} for path in ranked[:_MOST_LISTED]]
