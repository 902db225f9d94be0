"""Tensors of which each rank holds a piece."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.core.values import Array


@dataclass(frozen=True, eq=False)
class Spot:
    """Where one rank's piece lies in the whole."""

    whole: tuple[int, ...]
    indices: tuple[NDArray[np.int64], ...]
    """For each axis, the places that the piece covers."""
    team: tuple[int, ...]
    """The ranks whose pieces make one whole, this one among them. Other ranks hold copies."""
    weight: float | None = None
    """Set where pieces overlap and are added up, each times this."""

    @classmethod
    def along(cls, axis: int, shapes: Mapping[int, tuple[int, ...]], rank: int) -> Spot:
        """For pieces, given by rank, that are laid end to end."""
        own = shapes[rank]
        start = sum(shape[axis] for other, shape in shapes.items() if other < rank)
        whole = (*own[:axis], sum(shape[axis] for shape in shapes.values()), *own[axis + 1 :])
        indices = tuple(np.arange(length) + start * (number == axis) for number, length in enumerate(own))
        return cls(whole, indices, tuple(shapes))

    def cut(self, whole: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(whole[np.ix_(*self.indices)])


@dataclass(frozen=True, eq=False)
class Piece(Array):
    spot: Spot


@dataclass(frozen=True, eq=False)
class Joined(Array):
    """A whole tensor, with what each rank had of it."""

    held: Mapping[int, Array]


def assembled(pieces: list[Piece]) -> Array:
    whole = np.zeros(pieces[0].spot.whole, dtype=pieces[0].data.dtype)
    for piece in pieces:
        if (weight := piece.spot.weight) is None:
            whole[np.ix_(*piece.spot.indices)] = piece.data
        else:
            whole[np.ix_(*piece.spot.indices)] += piece.data if weight == 1 else weight * piece.data
    return Array(whole, pieces[0].dtype)
