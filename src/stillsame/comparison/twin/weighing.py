"""Evens out noise, so that a change shows where the noise is weak."""

from __future__ import annotations

import numpy as np

from stillsame.comparison.twin.observation import Rows

_MOST_DAMPED = 96
_MOST_ROWS_FOR_DAMPING = 1024


class Weighing:
    """Noisy rows count less, and so do the directions in which the noise is strongest."""

    def __init__(self, samples: list[Rows], *, damps: bool) -> None:
        power = np.mean([np.square(sample).mean(1, keepdims=True) for sample in samples], axis=0)
        self._scales = (power + power.mean() / 4) ** -0.5 if power.any() else np.zeros_like(power)
        noise = np.concatenate([sample * self._scales for sample in samples])
        noise = noise[:: -(-len(noise) // _MOST_ROWS_FOR_DAMPING)]
        damped = min(_MOST_DAMPED, len(noise) // 2, noise.shape[1] // 2) if damps and noise.any() else 0
        self._directions = self._lost = np.zeros((0, noise.shape[1]), np.float32)
        if damped:
            # The smaller of the two Gram matrices has the same strongest directions.
            tall = len(noise) > noise.shape[1]
            powers, axes = np.linalg.eigh((noise.T @ noise if tall else noise @ noise.T).astype(np.float64))
            floor = max(powers[:-damped].sum() / (noise.shape[1] - damped), powers[-1] * 1e-4)
            powers, axes = np.maximum(powers[-damped:], floor), axes[:, -damped:]
            self._directions = (
                axes.T.astype(np.float32) if tall else (axes / np.sqrt(powers)).T.astype(np.float32) @ noise
            )
            self._lost = self._directions * (1 - np.sqrt(floor / powers))[:, None].astype(np.float32)

    def __call__(self, values: Rows) -> Rows:
        with np.errstate(all="ignore"):
            scaled: Rows = values * self._scales
            scaled -= (scaled @ self._directions.T) @ self._lost
        return scaled
