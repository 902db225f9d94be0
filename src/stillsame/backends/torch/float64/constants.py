"""The constants of a float64 run: which ones it used, and what rounding them would do."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable

import torch

from stillsame.backends.torch.arrays import dtype_name, rounded
from stillsame.backends.torch.shards import is_sharded, local
from stillsame.core.run import constant_fingerprint
from stillsame.core.runner import Perturbation
from stillsame.core.values import unit_roundoff

FLOAT32_UNIT = unit_roundoff("float32")
_EXACT_BITS = 2**12
# A float32 kernel rounds at each step. One for 16 bits adds up in float32, and rounds about once.
_FLOAT32_KERNEL_ROUNDINGS = 4


class Constants:
    def __init__(self, round_to: str | None, perturbation: Perturbation | None) -> None:
        self.used: set[int] = set()
        self.round_to = round_to
        self._perturbation = perturbation
        self.trial = None if perturbation is None else perturbation.trial
        self.moves_results = perturbation is not None and perturbation.results
        self._results = 0
        stored_in = (perturbation and perturbation.dtype) or round_to or "float32"
        self._unit = max(unit_roundoff(stored_in), FLOAT32_UNIT)

    def tensor(self, wide: torch.Tensor) -> tuple[torch.Tensor, bool]:
        """A weight, table or input as this run uses it, and whether it was perturbed."""
        wide = self.rounded(wide)
        if not _is_dense(wide) or not self.moves(fingerprint := fingerprint_of([wide])):
            return wide, False
        return self._perturbed(wide, self._unit, fingerprint), True

    def rounded(self, tensor: torch.Tensor) -> torch.Tensor:
        return rounded(tensor, self.round_to)

    def perturbed(self, wide: torch.Tensor, seed: int) -> torch.Tensor:
        return self._perturbed(wide, self._unit, seed)

    def kernel_operand(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """About to be rounded to `dtype`. Where both sides get the same bits from that, it is no noise."""
        if not _is_dense(wide) or torch.equal(narrow := wide.to(dtype).to(wide.dtype), wide):
            return wide
        fingerprint = fingerprint_of([narrow])
        return self._perturbed(wide, self._unit_of(dtype), fingerprint) if self.moves(fingerprint) else wide

    def kernel_result(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Likewise for what a kernel returned in that dtype, where every large value is a whole number."""
        if wide.dtype.to_real() != torch.float64 or not _is_dense(wide) or dtype.itemsize == 1:
            return wide
        unit = max(self._unit_of(dtype), _FLOAT32_KERNEL_ROUNDINGS * FLOAT32_UNIT)
        fingerprint = fingerprint_of([wide])
        return self._perturbed(wide, unit, fingerprint, whole=True) if self.moves(fingerprint) else wide

    def _unit_of(self, dtype: torch.dtype) -> float:
        return FLOAT32_UNIT if self.moves_results else unit_roundoff(dtype_name(dtype.to_real()))

    def scalar(self, value: float) -> float:
        if (
            not math.isfinite(value)
            or value.is_integer()
            or (math.frexp(value)[0] * _EXACT_BITS).is_integer()
        ):
            return value  # no precision would round it
        fingerprint = hash(value)
        if not self.moves(fingerprint):
            return value
        draw = random.Random(hash((fingerprint, self._perturbation and self._perturbation.trial)))
        return value * (1 + FLOAT32_UNIT * draw.choice((-1, 1)) * draw.uniform(0.5, 1))

    def computed(self, wide: torch.Tensor, *, foldable: bool) -> torch.Tensor:
        self._results += 1
        if self._perturbation is None or not (foldable or self._perturbation.results):
            return wide
        return self._perturbed(wide, FLOAT32_UNIT, self._results)

    def _perturbed(self, wide: torch.Tensor, unit: float, seed: int, *, whole: bool = False) -> torch.Tensor:
        if self._perturbation is None or not _is_dense(wide):
            return wide
        if is_sharded(wide):
            moved = wide.clone()
            local(moved).copy_(self._perturbed(local(wide), unit, seed, whole=whole))
            return moved
        generator = torch.Generator().manual_seed(hash((seed, self._perturbation.trial)) % 2**63)
        signs = torch.empty(wide.shape, dtype=torch.int8, device="cpu").random_(2, generator=generator)
        step = wide * signs.mul_(2).sub_(1).to(wide.device) * unit
        # Whole numbers are masks, counts and fills, which rounding leaves alone.
        if not wide.is_complex():
            step.masked_fill_(wide.isinf() if whole else wide == wide.round(), 0)
        return wide + step

    def moves(self, fingerprint: int) -> bool:
        """Notes that this constant was used, and says whether to perturb it."""
        self.used.add(fingerprint)
        return self._perturbation is not None and fingerprint not in self._perturbation.spare


def fingerprint_of(pieces: Iterable[torch.Tensor]) -> int:
    return constant_fingerprint(map(size_and_bits, pieces))


def size_and_bits(wide: torch.Tensor) -> tuple[int, int]:
    """The sum of the bits is exact, and blind to how the values are laid out."""
    own = local(wide)
    real = torch.view_as_real(own.resolve_conj()) if own.is_complex() else own.resolve_neg()
    return own.numel(), int(real.detach().view(torch.int64).sum())


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
