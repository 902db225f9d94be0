"""The one step that bitsandbytes keeps private."""

from __future__ import annotations

import sys
from typing import Any

import torch


def unpacked_4bit(data: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:
    """Undoes the repacking for AVX-512. It changes `state`, and leaves its scales transposed."""
    unpacked, state = sys.modules["bitsandbytes"].functional._convert_weight_packed_for_cpu_inverse(
        data, state
    )
    return unpacked, state
