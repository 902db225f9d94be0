"""Models from the Hugging Face hub or a saved folder, with whatever transformers the environment has."""

from __future__ import annotations

import copy
import inspect
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from ..errors import UsageError, one_line
from ..portable.pretrained import effective_settings, is_pretrained_model, loaded_parameters, placed_like
from ..wording import count, listing, suggestion

_REPOSITORY_OPTIONS = ("revision", "subfolder", "cache_dir", "local_files_only")
_MODEL_OPTIONS = ("variant", "attn_implementation", "experts_implementation", "ignore_mismatched_sizes")
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


def described(model: Any) -> dict[str, Any] | None:
    """What the other process needs to make inputs for it."""
    if not is_pretrained_model(model):
        return None
    return {
        "config": json.dumps(_settings(model.config), default=str),
        "main_input_name": getattr(model, "main_input_name", "input_ids"),
        "generates": generation_config(model) is not None,
        "name": getattr(model, "name_or_path", ""),
    }


def generation_config(model: Any) -> dict[str, Any] | None:
    """As `generate` applies it. None unless this is a decoder-only model that has one."""
    config = getattr(model, "generation_config", None) if is_pretrained_model(model) else None
    if config is None or model.config.is_encoder_decoder or not model.can_generate():
        return None
    return effective_settings(config)


def _settings(config: Any) -> dict[str, Any]:
    names = [*config.to_dict(), *getattr(config, "attribute_map", ())]
    values = {name: getattr(config, name, None) for name in names if not name.startswith("_")}
    return {
        name: _settings(v) if hasattr(v, "to_json_string") and hasattr(v, "model_type") else v
        for name, v in values.items()
    }


def builder(spec: dict[str, Any], trust: dict[str, bool]) -> Callable[[], dict[str, Any]]:
    # Left on, transformers fetches and runs kernels, and asks the hub to convert pickled weights.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    if not trust["remote_code"]:
        os.environ["USE_HUB_KERNELS"] = "NO"
    try:
        import transformers
    except Exception as error:
        raise UsageError(
            f"{sys.executable} cannot import transformers ({one_line(error, 100)}), which hf: targets need. "
            "Give an environment that has it."
        ) from None
    settings = dict(spec["arguments"])
    where = {name: settings.pop(name) for name in _REPOSITORY_OPTIONS if name in settings}
    where = {name: str(value) if type(value) is int else value for name, value in where.items()}
    options = {name: settings.pop(name) for name in _MODEL_OPTIONS if name in settings}
    if "/" in str(options.get("attn_implementation")) and not trust["remote_code"]:
        raise UsageError(
            "That attn_implementation runs code from the hub. Pass --trust-remote-code if you trust it."
        )
    if _mentions(transformers.AutoConfig.from_pretrained, "trust_remote_code"):
        where["trust_remote_code"] = trust["remote_code"]  # left unset, transformers asks at the terminal
    options.update(
        _safety(transformers, trust), **_dtype_option(transformers, settings.pop("dtype", "float32"))
    )
    return lambda: _load(transformers, spec["location"], where, options, settings)


def _mentions(function: Any, option: str) -> bool:
    """Its options come through **kwargs, so only the source tells which this version has."""
    return option in inspect.getsource(function)


def _safety(transformers: Any, trust: dict[str, bool]) -> dict[str, Any]:
    if trust["pickle"]:
        return {}
    if not _mentions(transformers.PreTrainedModel.from_pretrained, "use_safetensors"):
        raise UsageError(
            f"transformers {transformers.__version__} cannot be kept from unpickling weights, which could "
            "run code. Pass --trust-pickle if you trust the model."
        )
    return {"use_safetensors": True}


def _dtype_option(transformers: Any, name: Any) -> dict[str, Any]:
    import torch

    dtype = name if name == "auto" else getattr(torch, _DTYPES.get(str(name), str(name)), None)
    if name != "auto" and not getattr(dtype, "is_floating_point", False):
        raise UsageError(f"dtype={name} is not a floating-point type. Write float32, bfloat16 or float16.")
    load = transformers.PreTrainedModel.from_pretrained
    if _mentions(load, 'pop("dtype"'):
        return {"dtype": dtype}
    return {"torch_dtype": dtype} if dtype != torch.float32 or _mentions(load, "torch_dtype") else {}


def _load(transformers: Any, name: str, where: Any, options: Any, settings: dict[str, Any]) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(name, **where)
    for path, value in settings.items():
        _set(config, path, value)
    notes, architecture = [], next(iter(getattr(config, "architectures", None) or ()), "")
    own_code = [k for k, v in getattr(config, "auto_map", {}).items() if str(v).endswith(f".{architecture}")]
    if own_code and where.get("trust_remote_code"):
        architecture = own_code[0]
    model_class = getattr(transformers, architecture, None)
    if model_class is None:
        notes.append(f"The config of {name} names no known task head, so the base model was used.")
    model, loading = (model_class or transformers.AutoModel).from_pretrained(
        name, config=config, output_loading_info=True, **where, **options
    )
    drawn = sorted(loading["missing_keys"])
    if drawn:
        notes.append(
            f"The checkpoint of {name} lacks {count(len(drawn), 'weight')}, drawn at random under a fixed "
            f"seed instead: {listing(drawn, limit=3)}."
        )
    return {"model": model.eval(), "notes": notes, "loaded": loaded_parameters(model, drawn)}


def _set(config: Any, path: str, value: Any) -> None:
    """transformers would silently take a name that it does not know."""
    holder, (*route, name) = config, path.split(".")
    for key in (*route, name):
        known = (
            holder if isinstance(holder, dict) else _settings(holder) if hasattr(holder, "to_dict") else {}
        )
        if key not in known:
            raise UsageError(
                f"{path!r} is not a setting of this model or of its loader. {suggestion(key, list(known))}"
            )
        parent, holder = holder, holder[key] if isinstance(holder, dict) else getattr(holder, key)
    if isinstance(value, str) and isinstance(holder, (bool, int, float)):
        raise UsageError(
            f"{path} is {json.dumps(holder)} now, and cannot be the text {value!r}. Values are read as JSON."
        )
    if isinstance(parent, dict):
        parent[name] = value
    else:
        setattr(parent, name, float(value) if type(holder) is float and type(value) is int else value)


def from_config(model: Any) -> Any:
    """A new instance with other weights; None unless the model has a config that describes it as it is."""
    if not is_pretrained_model(model):
        return None
    try:
        built = type(model)(copy.deepcopy(model.config))
    except (TypeError, ValueError):  # a subclass with a constructor of its own
        return None
    ours, theirs = ({key: t.shape for key, t in m.state_dict().items()} for m in (model, built))
    return placed_like(model, built) if ours == theirs else None


def reopened(model: Any, path: str) -> Any:
    transformers, weight = sys.modules["transformers"], next(model.parameters())
    options = _dtype_option(transformers, str(weight.dtype).rpartition(".")[2])
    if hasattr(model.config, "_attn_implementation"):  # chosen at loading, never saved
        options["attn_implementation"] = model.config._attn_implementation
    # Its weights may be mapped from the file, which is about to be deleted.
    return (
        type(model)
        .from_pretrained(path, **options)
        ._apply(lambda tensor: tensor.to(weight.device, copy=True))
    )
