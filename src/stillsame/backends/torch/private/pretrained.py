"""What transformers keeps private."""

from __future__ import annotations

import copy
from typing import Any

import torch


def built_from_config(model: Any, dtype: torch.dtype | None) -> torch.nn.Module | None:
    try:
        built: torch.nn.Module = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
    except (AttributeError, TypeError, ValueError):  # as a rule, a subclass with a constructor of its own
        return None
    return built
