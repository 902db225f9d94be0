"""Channels first, as torch has them, against channels last."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from stillsame.backends.jax_keras import trees
from stillsame.core.gap import measure
from stillsame.core.runner import Inputs
from stillsame.core.values import Array, Tree, paired_paths

Move = tuple[int, int]
"""An axis, and where it goes."""
TO_LAST, TO_FIRST = (1, -1), (-1, 1)

# Where both orders have the right shape, the other one must bring the values this much closer.
CLEARLY_CLOSER = 0.5


def _has_channels(leaf: Any) -> bool:
    return (
        trees.is_array(leaf) and leaf.ndim > 2 and (trees.is_float(leaf) or trees.dtype_of(leaf) == "uint8")
    )


def moved_inputs(inputs: Inputs, move: Move) -> Inputs | None:
    """None if no input can have channels."""
    if not any(_has_channels(leaf) for _, leaf in trees.leaves((inputs.args, inputs.kwargs))):
        return None
    return trees.map_arrays(
        lambda array: trees.as_tensor(array).movedim(*move).contiguous() if _has_channels(array) else array,
        inputs,
    )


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
