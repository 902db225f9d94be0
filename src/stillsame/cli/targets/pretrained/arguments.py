"""Checks a loader's arguments, since transformers silently ignores those it does not know."""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from stillsame.cli.targets.pretrained import import_transformers
from stillsame.errors import UsageError, one_line
from stillsame.wording import suggestion

REPOSITORY_OPTIONS = {"revision": str, "subfolder": str, "cache_dir": str, "local_files_only": bool}
MODEL_OPTIONS = {
    "dtype": str,
    "variant": str,
    "attn_implementation": str,
    "experts_implementation": str,
    "ignore_mismatched_sizes": bool,
}

_SPELT_OTHERWISE = {
    "torch_dtype": "Write dtype= instead.",
    "trust_remote_code": "Pass --trust-remote-code instead.",
    "weights_only": "Pass --trust-pickle to load pickled weights.",
    "use_safetensors": "Pass --trust-pickle to load pickled weights.",
    "device": "Pass --device instead.",
    "device_map": "Pass --device instead.",
    "token": "Set HF_TOKEN in the environment instead.",
}
_DTYPES = ("float32", "bfloat16", "float16", "float64")
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list in brackets",
    dict: "a JSON object",
}


def options_in(arguments: Mapping[str, Any], types: Mapping[str, type]) -> dict[str, Any]:
    """The arguments that `types` names, each of its type."""
    options = {name: value for name, value in arguments.items() if name in types}
    for name, value in options.items():
        if types[name] is str and type(value) is int:
            options[name] = str(value)  # a revision or a folder may be all digits
        elif not isinstance(value, types[name]):
            raise _wrong_type(name, value, types[name])
    return options


def dtype_named(name: str) -> torch.dtype | str:
    plain = name.removeprefix("torch.")
    plain = _DTYPE_ALIASES.get(plain, plain)
    if plain == "auto":
        return plain
    if plain not in _DTYPES:
        raise UsageError(f"dtype={name} is not a floating-point type. {suggestion(plain, _DTYPES)}")
    dtype: torch.dtype = getattr(torch, plain)
    return dtype


def check_attention(name: str | None, *, remote_code: bool) -> None:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    known = {"eager", *ALL_ATTENTION_FUNCTIONS.valid_keys()}
    if name is None or name in known:
        return
    if "/" not in name:
        raise UsageError(f"attn_implementation={name} is not known. {suggestion(name, known)}")
    if not remote_code:
        raise UsageError(
            f"attn_implementation={name} runs code from the hub. Pass --trust-remote-code if you trust it."
        )


def apply_settings(config: Any, arguments: Mapping[str, Any]) -> list[str]:
    """Write the arguments that are not loader options into the config. Returns notes for the report."""
    notes: list[str] = []
    for name, value in arguments.items():
        if name in _SPELT_OTHERWISE:
            raise UsageError(f"{name} is not an argument of this loader. {_SPELT_OTHERWISE[name]}")
        if name not in REPOSITORY_OPTIONS and name not in MODEL_OPTIONS:
            notes.extend(_apply(config, name, name, value))
    return notes


def _apply(holder: Any, path: str, name: str, value: Any) -> Iterator[str]:
    """Set what is left of the dotted `path` in `holder`, a config or a dict within one."""
    key, _, deeper = path.partition(".")
    is_dict = isinstance(holder, dict)
    known = set(holder) if is_dict else _declared(holder) | _public(vars(holder))
    if key not in known:
        choices = {*map(str, known), *_nested_names(holder)}
        if path == name:
            choices |= {*REPOSITORY_OPTIONS, *MODEL_OPTIONS, "weights"}
        advice = suggestion(key, choices)
        raise UsageError(f"{name!r} is not a setting of this model or of its loader. {advice}")
    current = holder[key] if is_dict else getattr(holder, key, None)

    if deeper:
        if not isinstance(current, dict) and not _is_config(current):
            raise UsageError(f"{name!r} is not a setting, because {key} has no parts. Write {key}=VALUE.")
        yield from _apply(current, deeper, name, value)
    elif _is_config(current):
        if not isinstance(value, dict):
            raise UsageError(f"{name} is a group of settings. Write {name}.SETTING=VALUE.")
        for inner_key, inner_value in value.items():
            yield from _apply(current, inner_key, f"{name}.{inner_key}", inner_value)
    elif is_dict:
        holder[key] = _like(current, name, value)
    else:
        _set(holder, key, name, _like(current, name, value))
        if key not in _declared(holder):
            yield f"{type(holder).__name__} does not declare {name}, so setting it may do nothing."


def _set(config: Any, key: str, name: str, value: Any) -> None:
    try:
        setattr(config, key, value)
    except Exception as error:  # transformers 5 validates fields, with exception types of its own
        raise UsageError(f"{name}={json.dumps(value)} was refused ({one_line(error)}).") from None


def _like(current: Any, name: str, value: Any) -> Any:
    """`value`, if it can stand where `current` does."""
    from transformers.activations import ACT2CLS

    kind = list if isinstance(current, tuple) else type(current)
    if value is None or kind not in _TYPE_NAMES:
        return value
    if kind is float and type(value) is int:
        return float(value)
    # A config.json may spell a float as 1, and a size may be one number or a pair.
    if kind is not type(value) and (kind, type(value)) not in {(int, float), (int, list), (list, int)}:
        raise _wrong_type(name, value, kind)
    if kind is str and "act" in name and current in ACT2CLS and value not in ACT2CLS:
        raise UsageError(f"{name}={value} is not an activation function. {suggestion(value, ACT2CLS)}")
    return value


def _wrong_type(name: str, value: Any, wanted: type) -> UsageError:
    return UsageError(
        f"{name} takes {_TYPE_NAMES[wanted]}, not {json.dumps(value)}. Values are read as JSON."
    )


def _declared(config: Any) -> set[str]:
    """The settings that the config's class knows of, as against leftovers in a config.json."""
    names = set(config.attribute_map)
    for cls in type(config).__mro__[:-1]:
        if dataclasses.is_dataclass(cls):
            names.update(field.name for field in dataclasses.fields(cls))
        if constructor := vars(cls).get("__init__"):
            names.update(inspect.signature(constructor).parameters)
        names.update(key for key, item in vars(cls).items() if isinstance(item, property) and item.fset)
    return {name for name in _public(names) if hasattr(config, name)}


def _nested_names(holder: Any) -> Iterator[str]:
    for key, value in (holder if isinstance(holder, dict) else vars(holder)).items():
        if isinstance(value, dict) or _is_config(value):
            yield from (f"{key}.{inner}" for inner in _public(getattr(value, "__dict__", value)))


def _public(names: Any) -> set[str]:
    return {name for name in names if isinstance(name, str) and not name.startswith("_")}


def _is_config(value: Any) -> bool:
    return isinstance(value, import_transformers().PretrainedConfig)
