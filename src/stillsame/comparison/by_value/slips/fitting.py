"""Finds the value of one scalar argument that makes this side give the other's result."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from stillsame.comparison.by_value.graph import identity
from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Rename, same_place
from stillsame.core.fits import shortest
from stillsame.core.runner import Edits

_STEPS = 8
_FILL = 1e30


def with_scalar(region: Region, index: int, name: str, value: float) -> Callable[[Rename], Edits]:
    return region.new_arguments(index, lambda arguments: {name: value})


def fitted(region: Region, index: int, name: str, start: float, probe: float) -> float | None:
    """By secant steps on the result where the sides rejoin. None if this scalar does not explain the gap."""
    if region.rejoin is None or index not in region.graph.ancestors([region.rejoin[0]]):
        return None
    end, target = region.rejoin
    usable = np.abs(target) < _FILL

    def residual(values: Values) -> Values:
        return np.asarray(values[usable] - target[usable], dtype=np.float64)

    old, old_residual, new = start, residual(region.graph.values(end)), probe
    gap = np.linalg.norm(old_residual)
    resolution = float(np.finfo(target.dtype).eps * np.linalg.norm(target[usable]))
    for step in range(_STEPS):
        graph = region.rerun(with_scalar(region, index, name, new)(same_place), end)
        if graph is None or (place := graph.places.get(identity(region.graph.operators[end]))) is None:
            return None
        new_residual = residual(graph.values(place))
        slope = (new_residual - old_residual) / (new - old)
        steepness = float(np.linalg.norm(slope))
        if not 0 < steepness < np.inf:
            return None
        shift = float((slope * new_residual).sum()) / steepness**2
        left = float(np.linalg.norm(new_residual - shift * slope))
        if step == 0 and left > 0.7 * gap:
            return None
        best = new - shift if (new - shift) * start > 0 else new / 10
        if abs(shift) * steepness <= left or abs(shift) < 1e-12 * abs(best):
            return shortest(best, max(4 * max(left, resolution) / steepness, 1e-9 * abs(best)))
        old, old_residual, new = new, new_residual, best
    return shortest(new, 1e-6 * abs(new))
