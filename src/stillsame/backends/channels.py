"""Moves the channel axis of outputs, for two sides that keep it in different places."""

from __future__ import annotations

import math

import numpy as np

from stillsame.core.gap import measure
from stillsame.core.values import Array, Tree, paired_paths

# Channels first, as torch has them, against channels last.
Move = tuple[int, int]
"""An axis, and where it goes."""
TO_LAST, TO_FIRST = (1, -1), (-1, 1)

# Where both orders have the right shape, the other one must bring the values this much closer.
CLEARLY_CLOSER = 0.5


def moved(array: Array, move: Move) -> Array:
    return Array(np.moveaxis(array.data, *move), array.dtype)


def output_moves(outputs: Tree, reference: Tree) -> tuple[dict[str, Move], float]:
    """By path, the moves that give outputs the reference's order; and the largest gap that is left."""
    moves, gaps = {}, []
    partners = dict(paired_paths(outputs, reference))
    spare = [leaf for path, leaf in reference.items() if path not in partners.values()]
    for path, leaf in outputs.items():
        others = [reference[partners[path]]] if path in partners else spare
        gap = min((measure(leaf, other).relative for other in others), default=math.inf)
        for move in (TO_FIRST, TO_LAST) if isinstance(leaf, Array) and leaf.data.ndim > 2 else ():
            assert isinstance(leaf, Array)
            turned = min((measure(moved(leaf, move), other).relative for other in others), default=math.inf)
            if turned < CLEARLY_CLOSER * gap:
                moves[path], gap = move, turned
        gaps += [gap] if path in partners or path in moves else []
    return moves, max(gaps, default=math.inf)
