"""Lets the pieces of a sharded weight count as the one constant that they make up.

Otherwise each would pass for a constant that only one side has, and be allowed a rounding of its own.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from stillsame.core.run import Run, constant_fingerprint
from stillsame.core.runner import Perturbation


@dataclass(frozen=True)
class Fingerprints:
    whole: dict[int, int]
    """By that of a piece."""

    @classmethod
    def of(cls, sums: list[dict[str, tuple[tuple[int, ...], int, int]]]) -> Fingerprints:
        whole = {}
        for own in sums:
            for path, (team, size, bits) in own.items():
                pieces = (sums[rank][path][1:] for rank in team if path in sums[rank])
                whole[constant_fingerprint([(size, bits)])] = constant_fingerprint(pieces)
        return cls(whole)

    def as_whole(self, run: Run) -> Run:
        constants = frozenset(self.whole.get(piece, piece) for piece in run.arithmetic.constants)
        return replace(run, arithmetic=replace(run.arithmetic, constants=constants))

    def for_pieces(self, perturbation: Perturbation | None) -> Perturbation | None:
        if perturbation is None:
            return None
        spared = {piece for piece, whole in self.whole.items() if whole in perturbation.spare}
        return replace(perturbation, spare=perturbation.spare | spared)
