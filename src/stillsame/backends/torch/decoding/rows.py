"""Rows of token ids as one batch for a causal language model."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import torch

from stillsame.backends.torch.decoding.pretrained import generating_part
from stillsame.backends.torch.state import reachable
from stillsame.backends.torch.state.placement import Placement
from stillsame.core.runner import Inputs


def token_batch(model: object, rows: Sequence[Sequence[int]], last: int) -> Inputs:
    """Padded on the right, where no token looks. The logits are wanted at the `last` positions alone."""
    width, device = max(map(len, rows)), Placement.of(reachable.named_modules(model).values()).device
    ids = torch.tensor([[*row, *[row[-1]] * (width - len(row))] for row in rows], device=device)
    if (inner := generating_part(model)) is None:
        return Inputs.of(ids)
    keeps = "logits_to_keep" in inspect.signature(inner.forward).parameters
    return Inputs.of({"input_ids": ids, "use_cache": False, **({"logits_to_keep": last} if keeps else {})})
