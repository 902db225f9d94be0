"""Products with large weights in float64, which are most of what such a run costs.

The weight is widened a block at a time. A product that another run of the comparison has made, from the
same weight and the same operand, is not made again.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from stillsame.backends.torch import private
from stillsame.backends.torch.float64.constants import Constants, fingerprint_of
from stillsame.core import spill
from stillsame.core.blocks import blocks
from stillsame.core.shared_work import shared_results

SMALLEST_WEIGHT = 2**17
_BLOCK = 2**19
_NARROWEST_BLOCK = 256
# Operands this close, element by element, differ by float64's own rounding: a tenth of what counts as gone.
_SAME_OPERAND = 1e-13
_SAMPLES = 256
_MOST_REMEMBERED = 32


def is_large_weight(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not value.is_nested
        and value.ndim == 2
        and value.numel() >= SMALLEST_WEIGHT
        and value.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and value.is_cpu
        and (value.is_contiguous() or value.stride() == (1, len(value)))
    )


def takes_large_weight(x: Any, weight: Any) -> bool:
    return (
        is_large_weight(weight)
        and type(x) is torch.Tensor
        and x.is_cpu
        and x.layout == torch.strided
        and not x.is_nested
        and x.is_floating_point()
        and x.numel() > 0
    )


class LargeWeight:
    """A large matrix, as one run uses it."""

    def __init__(self, matrix: torch.Tensor, constants: Constants) -> None:
        self._matrix, self._constants, self._shared = matrix.detach(), constants, shared_results()
        self._by_column = not matrix.is_contiguous()
        self._contents = None if self._shared is None else (self._digest(), constants.round_to)
        self._fingerprint: int | None = self._shared.get(self._contents) if self._shared else None
        if self._fingerprint is None and constants.trial is not None:
            self._fingerprint = fingerprint_of(block for _, block in self._blocks())
        self.perturbed = self._fingerprint is not None and constants.moves(self._fingerprint)

    def times(self, x: torch.Tensor) -> torch.Tensor:
        """`x @ self`, for a float64 matrix."""
        if self._shared is None or self._constants.moves_results:
            return self._multiplied(x)
        operand = np.from_dlpack(x.detach().resolve_neg())
        key = (self._contents, self.perturbed, self.perturbed and self._constants.trial, x.shape)
        made = self._shared.setdefault(key, [])
        result = next((y for known, y in reversed(made) if _is_same_operand(operand, known)), None)
        if result is not None:
            return torch.from_numpy(spill.taken_out(result))
        product = self._multiplied(x)
        self._shared[self._contents] = self._fingerprint
        if len(made) < _MOST_REMEMBERED:
            made.append((spill.kept(operand), spill.kept(np.from_dlpack(product))))
        return product

    def _multiplied(self, x: torch.Tensor) -> torch.Tensor:
        product = x.new_empty(len(x), self._matrix.shape[1])

        def used_blocks() -> Iterator[torch.Tensor]:
            for columns, block in self._blocks():
                seed = hash((self._fingerprint, columns.start))
                used = self._constants.perturbed(block, seed) if self.perturbed else block
                torch.mm(x, used, out=product[:, columns])
                if self._fingerprint is None:
                    yield block

        fingerprint = fingerprint_of(used_blocks())
        if self._fingerprint is None:
            self._fingerprint = fingerprint
            self._constants.moves(fingerprint)
        return product

    def _blocks(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Some columns at a time, in float64. Each overwrites the last."""
        height, length = self._matrix.shape
        width = min(length, max(_NARROWEST_BLOCK, _BLOCK // height))
        space = self._matrix.new_empty(height * width, dtype=torch.float64)
        for start in range(0, length, width):
            part = self._matrix[:, start : start + width]
            room = space[: part.numel()]
            block = room.view(part.shape[::-1]).T if self._by_column else room.view(part.shape)
            yield slice(start, start + width), block.copy_(self._constants.rounded(part))

    def _digest(self) -> tuple[object, ...]:
        matrix = self._matrix.resolve_neg()
        memory = (matrix.T if self._by_column else matrix).reshape(-1).view(torch.uint8)
        return (
            xxhash.xxh3_128_digest(np.from_dlpack(memory).data),
            matrix.dtype,
            matrix.shape,
            self._by_column,
        )


def product(weight: LargeWeight, *operands: torch.Tensor) -> torch.Tensor:
    """`mm` or `addmm`, by the number of operands. The last is the weight's own matrix."""
    *bias, x, _ = operands
    with private.without_modes():
        result = weight.times(x)
        return result.add_(bias[0]) if bias else result


def _is_same_operand(x: NDArray[Any], known: NDArray[Any]) -> bool:
    # A sum that cancels to near zero keeps the rounding of its terms. The median stands for their size.
    sample = x.flat[:: max(1, x.size // _SAMPLES) | 1]
    sizes = np.sort(np.abs(sample[(sample != 0) & np.isfinite(sample)]))
    usual = sizes[(len(sizes) - 1) // 2] if len(sizes) else np.finfo(np.float64).tiny
    with np.errstate(all="ignore"):
        return all(
            (p == q).all() or (np.abs(p - q) / (np.abs(p) + usual) < _SAME_OPERAND).all()
            for p, q in blocks(x, known)
        )
