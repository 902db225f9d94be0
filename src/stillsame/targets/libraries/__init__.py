"""Loads a saved model with the library that wrote it, which its files tell."""

from __future__ import annotations

import pkgutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from stillsame.errors import UsageError
from stillsame.targets.libraries.saved import Saved
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Target, Trust
from stillsame.wording import suggestion

# Imported on first use, as each library takes seconds.
_LOADERS = {
    "transformers": "stillsame.targets.pretrained:load_pretrained",
    "sentence-transformers": "stillsame.targets.libraries.sentences:load",
    "peft": "stillsame.targets.libraries.adapters:load",
    "timm": "stillsame.targets.libraries.timm_models:load",
    "diffusers": "stillsame.targets.libraries.diffusion:load",
}


def load_saved(spec: TargetSpec, trust: Trust) -> Target:
    arguments = dict(spec.arguments)
    library = arguments.pop("library", None) or library_of(spec)
    if not isinstance(library, str) or library not in _LOADERS:
        raise UsageError(f"library={library} is not one that loads models. {suggestion(library, _LOADERS)}")
    target: Target = pkgutil.resolve_name(_LOADERS[library])(replace(spec, arguments=arguments), trust)
    target.spec = spec
    return target


def for_another_interpreter(spec: TargetSpec) -> tuple[TargetSpec, list[str]]:
    """The worker of --python loads with transformers alone. Returns the spec for it, and notes."""
    if spec.kind != "pretrained":
        return spec, []
    arguments = dict(spec.arguments)
    can_look = Path(spec.location).is_dir() or find_spec("huggingface_hub")
    library = arguments.pop("library", None) or (library_of(spec) if can_look else "transformers")
    if library in ("peft", "diffusers"):
        raise UsageError(
            f"--python does not load {library} folders such as {spec.label}. "
            "Load it in a function, and give that, as in model.py:build."
        )
    note = f"With --python, {spec.label} is loaded by transformers, without what {library} adds after it."
    return replace(spec, arguments=arguments), [note] * (library != "transformers")


def library_of(spec: TargetSpec) -> str:
    saved = Saved(spec)
    if saved.file("modules.json"):
        return "sentence-transformers"
    if saved.file("adapter_config.json"):
        return "peft"
    config = saved.settings("config.json")
    if "model_type" in config:
        return "transformers"
    if "_class_name" in config or (not config and saved.file("model_index.json")):
        return "diffusers"
    return "timm" if "architecture" in config else "transformers"
