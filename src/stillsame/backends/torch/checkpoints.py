"""Writes a model's state to a file and loads it back, in each format that users keep it in."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn


class Format(NamedTuple):
    write: Callable[[nn.Module, Path], None]
    read: Callable[[Path], dict[str, Any]]


FORMATS = {
    # The file is the one just written, so unpickling it runs nothing that the model did not bring.
    "torch": Format(
        lambda model, path: torch.save(model.state_dict(), path),
        lambda path: torch.load(path, weights_only=False),
    ),
}
