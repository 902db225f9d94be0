"""What is left of float32 values once they have been stored in a narrower format."""

from __future__ import annotations

import torch

from stillsame.core.precision import Format, Grid

_TF32_DROPPED = 1 << 13
_SMALL_BLOCK, _K_BLOCK = 32, 256


def stored(values: torch.Tensor, held: Format, shift: float = 1.0) -> torch.Tensor:
    """A new tensor. Rows and blocks run along the last axis. `shift` stretches the grid."""
    if isinstance(held, Grid):
        return _on_grid(values, held.narrow if held.narrow and values.shape[-1] % _K_BLOCK else held, shift)
    result = _as_float(values * shift, held).div_(shift) if shift != 1 else _as_float(values, held)
    # Real code keeps what would overflow, such as squares and mask fills, in a wider type.
    return result if result.sum().isfinite() else torch.where(result.isfinite(), result, values)


def _as_float(values: torch.Tensor, name: str) -> torch.Tensor:
    if name == "tf32":
        bits = values.contiguous().view(torch.int32)
        return ((bits + _TF32_DROPPED // 2) & -_TF32_DROPPED).view(torch.float32)
    return values.to(getattr(torch, name)).to(torch.float32, copy=name == "float32")


def _on_grid(values: torch.Tensor, grid: Grid, shift: float) -> torch.Tensor:
    width = values.shape[-1]
    if isinstance(grid.block, int):
        size = next((size for size in (grid.block, _SMALL_BLOCK) if width % size == 0), width)
    else:
        size = width if grid.block == "row" else values.numel()
    blocks = values.reshape(-1, size)
    low, high = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    half = 2 ** (grid.bits - 1)
    if grid.form == "offset":
        scale = (high - low) / (2 * half - 1)
    elif grid.form == "signed":
        scale = torch.where(high > -low, high, low) / -half
    else:
        scale = torch.maximum(high, -low) / (half - (0.5 if grid.form == "half-step" else 1))
    scale = scale.masked_fill_(scale == 0, 1) * shift
    # ggml stores a block's minimum. Other quantisers keep zero on the grid.
    start = low if grid.form == "offset" and isinstance(grid.block, int) else None
    steps = (blocks / scale if start is None else (blocks - start).div_(scale)).round_()
    if grid.form != "offset" and shift == 1:
        steps.clamp_(-half, half - 1)
    if isinstance(grid.block, int):
        scale = scale.half().float()
    steps.mul_(scale)
    return (steps if start is None else steps.add_(start)).reshape(values.shape)
