"""GGUF files: reading them, running their weights in transformers, and running them in llama.cpp."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from stillsame.backends.formats import ModelFile
from stillsame.errors import UsageError

MAGIC, SUFFIX = b"GGUF", ".gguf"
OLDER_FORMATS = (b"lmgg", b"fmgg", b"tjgg")


def is_gguf(path: Path) -> bool:
    """By its content too: Ollama keeps its files under their hashes."""
    return ModelFile.readable(path).startswith((MAGIC, *OLDER_FORMATS)) or path.suffix.lower() == SUFFIX


def import_gguf() -> Any:
    try:
        import gguf
    except ImportError:
        raise UsageError(
            "Reading a GGUF file needs the gguf package. "
            "Install stillsame with its gguf extra: pip install '.[gguf]' in a clone."
        ) from None
    return gguf
