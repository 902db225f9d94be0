"""What is saved beside a model's weights, loaded by the libraries of this environment."""

from __future__ import annotations

import json
import os
from typing import Any

_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class ModelFiles:
    """`name` is a folder or a model on the hub, or None for a model that was never saved."""

    def __init__(self, name: str | None, options: dict[str, Any]) -> None:
        self.name, self.options = name, options
        self._loaded: dict[str, Any] = {}
        self._paths: dict[str, str | None] = {}

    def load(self, auto_class: str) -> Any:
        import transformers

        if auto_class not in self._loaded:
            self._loaded[auto_class] = getattr(transformers, auto_class).from_pretrained(
                self.name, **self.options
            )
        return self._loaded[auto_class]

    def tokenizer(self) -> Any:
        # Given a folder with no tokenizer, transformers 5 builds one that knows almost no token.
        return self.load("AutoTokenizer") if any(map(self._path, _TOKENIZER_FILES)) else None

    def media(self) -> str | None:
        """What its processor takes: "images" or "audio"."""
        nested = self._json("processor_config.json")
        parts = (nested.get(key) for key in ("image_processor", "feature_extractor", "audio_processor"))
        stated = next(filter(None, parts), None) or self._json("preprocessor_config.json")
        if not stated:
            return None
        return "audio" if "sampling_rate" in stated and "image_processor_type" not in stated else "images"

    def sentence_model(self) -> Any:
        kind = self._json("config_sentence_transformers.json").get("model_type", "SentenceTransformer")
        if not self._path("modules.json") or kind != "SentenceTransformer" or "subfolder" in self.options:
            return None
        if "sentences" not in self._loaded:
            from sentence_transformers import SentenceTransformer

            options = {key.replace("cache_dir", "cache_folder"): v for key, v in self.options.items()}
            safely = {"use_safetensors": True} if self._path("model.safetensors") else None
            self._loaded["sentences"] = SentenceTransformer(
                self.name, device="cpu", model_kwargs=safely, **options
            )
        return self._loaded["sentences"]

    def dtype(self) -> str | None:
        """That of the checkpoint: as its config states it, else that of its first float weight."""
        config = self._json("config.json")
        stated = config.get("dtype") or config.get("torch_dtype")
        path = None if stated else self._path("model.safetensors")
        if path is None:
            return stated if stated in _DTYPES.values() else None
        from safetensors import safe_open

        with safe_open(path, "pt") as weights:
            found = (weights.get_slice(name).get_dtype() for name in list(weights.keys()))
            return next((_DTYPES[name] for name in found if name in _DTYPES), None)

    def require_readable(self, file: str) -> None:
        try:
            self._json(file)
        except ValueError as error:
            raise ValueError(f"{file} is not valid JSON: {error}") from None

    def _json(self, file: str) -> dict[str, Any]:
        path = self._path(file)
        if path is None:
            return {}
        with open(path, "rb") as stream:
            return dict(json.load(stream))

    def _path(self, file: str) -> str | None:
        if file not in self._paths:
            self._paths[file] = self.name and self._found(self.name, file)
        return self._paths[file]

    def _found(self, name: str, file: str) -> str | None:
        if os.path.isdir(name):
            path = os.path.join(name, self.options.get("subfolder", ""), file)
            return path if os.path.isfile(path) else None
        where = {key: value for key, value in self.options.items() if key != "trust_remote_code"}
        try:
            from transformers.utils.hub import cached_file

            found: str | None = cached_file(
                name,
                file,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
                **where,
            )
        except (OSError, ValueError, ImportError):
            if not where.get("local_files_only"):
                raise
            return None  # the name that a model in memory remembers may be of a folder that is gone
        return found
