"""What holds for a transformers model in any version of that library."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any


def is_pretrained_model(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def effective_settings(config: Any) -> dict[str, Any]:
    # transformers 5 leaves unset values as None, and fills in its defaults, such as top_k=50, in generate.
    defaults: dict[str, Any] = getattr(config, "_get_default_generation_params", dict)()
    return {**defaults, **{name: value for name, value in vars(config).items() if value is not None}}


def loaded_parameters(model: Any, missing_keys: Collection[str]) -> dict[str, bool]:
    """By name, whether a checkpoint gave it values. A tied one needs them under one of its names only."""
    missing, held = set(missing_keys), model.state_dict(keep_vars=True)
    parameters = set(map(id, model.parameters()))
    filled = {id(tensor) for name, tensor in held.items() if name not in missing}
    return {name: id(tensor) in filled for name, tensor in held.items() if id(tensor) in parameters}


def placed_like(model: Any, built: Any) -> Any:
    """`built`, with each tensor on the device and in the dtype of its namesake in the model."""
    originals = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    for name, tensor in (*built.named_parameters(), *built.named_buffers()):
        if name in originals:
            tensor.data = tensor.data.to(originals[name].device, originals[name].dtype)
    return built
