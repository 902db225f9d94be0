"""Reads weights that come with no code: safetensors, `torch.save` files and state dicts."""

from __future__ import annotations

from pathlib import Path

from stillsame.backends.formats import ModelFile, holds_weights
from stillsame.backends.registry import FILES

SUFFIXES = (".safetensors", ".bin", ".ckpt", ".index.json")
"""Besides .pt and .pth, which TorchScript has too."""


def is_index(path: Path) -> bool:
    """As in model.safetensors.index.json, or model.safetensors.index.fp16.json."""
    return path.suffix.lower() == ".json" and "index" in path.name.lower().split(".")


def is_checkpoint(path: Path) -> bool:
    """With no framework loaded. A damaged file counts if its name says so, and its reader says why."""
    file = ModelFile(path)
    if any(backend.recognises(file) for backend in FILES):  # TorchScript is an archive of torch's too
        return False
    return holds_weights(file) or is_index(path) or path.suffix.lower() in (".safetensors", ".ckpt")
