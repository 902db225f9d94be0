"""Finds token ids and logits in what users, loops and models hand over."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch

from stillsame.core.capabilities.decoding import Logits, Tokens


def tokens_in(value: Any) -> Tokens | None:
    """From a list, array or tensor of ids, or a batch of one such."""
    value = getattr(value, "sequences", value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return None
    items = [item.tolist() if hasattr(item, "tolist") else item for item in value]
    if len(items) == 1 and isinstance(items[0], list | tuple):
        return tokens_in(items[0])
    whole = all(isinstance(item, Integral) and not isinstance(item, bool) for item in items)
    return tuple(map(int, items)) if whole else None


def logits_in(output: Any) -> torch.Tensor | None:
    if isinstance(output, Mapping):
        return logits_in(output.get("logits"))
    if hasattr(output, "logits"):
        return logits_in(output.logits)
    if isinstance(output, tuple):  # such as (logits, cache), or (loss, logits)
        return next((found for item in output if (found := logits_in(item)) is not None), None)
    if not isinstance(output, torch.Tensor):
        try:
            output = torch.from_numpy(np.array(output))
        except (TypeError, ValueError, RuntimeError):
            return None
    return output if output.is_floating_point() and output.ndim else None


def as_array(tensor: torch.Tensor) -> Logits:
    """A copy: loops scale and mask logits in place."""
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()
