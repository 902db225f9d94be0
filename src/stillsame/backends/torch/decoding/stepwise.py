"""Makes a model whose one call is a prefill and some decoding steps, so that `compare` can judge those."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

_STEPS = 4


def stepwise(model: Any, cache_name: str) -> nn.Module:
    """It has the layers of a transformers model under their own paths, and gives each step's logits."""

    class Decoding(nn.Module):
        def forward(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
            start = max(1, input_ids.shape[1] - _STEPS)
            cache, steps = None, []
            for tokens in (input_ids[:, :start], *input_ids[:, start:].split(1, dim=1)):
                output = model(input_ids=tokens, use_cache=True, return_dict=True, **{cache_name: cache})
                cache = output[cache_name]
                steps.append(output["logits"][:, -1])
            return {"logits": torch.stack(steps, dim=1)}

    decoding = Decoding()
    decoding.training = model.training
    for name, child in model.named_children():
        decoding.add_module(name, child)
    return decoding
