"""Stands for MXNet's global generator, whose state cannot be read."""

from __future__ import annotations

import mxnet as mx

_SEED = mx.random.seed


class GlobalGenerator:
    """Its state is the last seed, and the number of draws that are known to have followed."""

    def __init__(self) -> None:
        self._seed, self.draws = 0, 0

    def seed(self, seed_state: int, ctx: object = "all") -> None:
        _SEED(seed_state, ctx)
        self._seed, self.draws = seed_state, 0

    def get_state(self) -> tuple[int, int]:
        return self._seed, self.draws
