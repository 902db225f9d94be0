"""The loader of exported programs. Without any of this, only messages get worse."""

from __future__ import annotations

import sys
from typing import BinaryIO

import torch

_INNER_LOADER = "torch.export.pt2_archive._package"
LOADER_LOGS = ("torch.export", "torch._export.serde.serialize", _INNER_LOADER)


def load_with_inner_loader(file: BinaryIO) -> None:
    """For the error, which the public loader only logs."""
    if load := getattr(sys.modules.get(_INNER_LOADER), "load_pt2", None):
        load(file)


def has_guard_function(module: torch.nn.Module) -> bool:
    return hasattr(module, "_guards_fn")
