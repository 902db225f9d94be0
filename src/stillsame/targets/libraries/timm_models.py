"""A timm model with its classifier, and the transform that its data config describes."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch

from stillsame.errors import UsageError
from stillsame.targets.libraries.saved import Saved, imported
from stillsame.targets.pretrained import REPOSITORY_OPTIONS, dtype_named, explained
from stillsame.targets.seeding import seeded
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Repository, Target, Trust


def load(spec: TargetSpec, trust: Trust) -> Target:
    timm, saved = imported("timm", spec), Saved(spec)
    arguments = {name: value for name, value in spec.arguments.items() if name not in REPOSITORY_OPTIONS}
    dtype = dtype_named(str(arguments.pop("dtype", "float32")))
    if (config := saved.file("config.json")) is None:
        raise UsageError(f"{spec.label} has no config.json. Give a model that timm saved for the hub.")
    if saved.safe_weights(trust, "model.safetensors") is None:
        saved.file("pytorch_model.bin")
    # The files are fetched by now. Given a hub name, timm would know of no subfolder and no offline mode.
    with seeded(), explained(f"{spec.label} could not be built", "Check its files and arguments."):
        model = timm.create_model(f"local-dir:{Path(config).parent}", pretrained=True, **arguments)
    if isinstance(dtype, torch.dtype):
        model.to(dtype)
    return Target(spec, model.eval(), repository=Repository(spec.location, saved.options))


def is_timm_model(model: object) -> bool:
    return "timm" in sys.modules and "pretrained_cfg" in getattr(model, "__dict__", ())


def pixels(model: Any, images: list[Any]) -> torch.Tensor:
    """From Pillow images."""
    import timm.data

    config = timm.data.resolve_model_data_config(model)
    transform, mode = timm.data.create_transform(**config), "L" if config["input_size"][0] == 1 else "RGB"
    return torch.stack([transform(image.convert(mode)) for image in images])
