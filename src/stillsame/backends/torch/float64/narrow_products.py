"""Products that round more than their operands' dtype says: under TF32, and under autocast."""

from __future__ import annotations

from typing import Any

import torch

from stillsame.backends.torch import private

# By the switch that governs them. Names of functions and of operators alike.
PRODUCTS = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "addbmm", "linear", "matmul", "__matmul__"), "matmul"),
    **dict.fromkeys(("einsum", "scaled_dot_product_attention"), "matmul"),
    **dict.fromkeys(("convolution", "conv1d", "conv2d", "conv3d"), "conv"),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), "conv"),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), "rnn"),
}
_SIZE = 32
# Each survives in the arithmetic before it, and is lost in its own.
_SMALLEST_STEPS = {"bfloat16": 2.0**-10, "tf32": 2.0**-13}


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    device = tensor.device.type
    on = not tensor.is_meta and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if on else None


def float32_arithmetic(kind: str, device: torch.device) -> str | None:
    """What a float32 product of this kind rounds its operands to on that device, if anything."""
    if device.type == "cuda":  # cuDNN picks a kernel by size, so a small trial would prove nothing
        return (
            "tf32" if private.uses_tf32(kind) and torch.cuda.get_device_capability(device)[0] >= 8 else None
        )
    if device.type == "meta" or kind == "rnn":
        return None
    made: dict[str, Any] = {"dtype": torch.float32, "device": device}
    # Tensors that the operator log has not seen made count as weights, so the trial stays out of it.
    with private.without_modes():
        identity = torch.eye(_SIZE, **made)
        trials = {
            name: torch.full((_SIZE, _SIZE), 1 + step, **made) for name, step in _SMALLEST_STEPS.items()
        }
    with torch.autocast(device.type, enabled=False):
        for name, x in trials.items():
            y = x @ identity if kind == "matmul" else torch.conv1d(x[None], identity[..., None])[0]
            if not torch.equal(x, y):
                return name
    return None
