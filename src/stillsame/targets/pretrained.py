"""Loads a model with its task head from the Hugging Face hub, or from a folder saved by transformers.

The loader's arguments are checked here, since transformers silently ignores those that it does not know.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from stillsame.backends.registry import RemoteModel
from stillsame.errors import UsageError, one_line
from stillsame.portable.pretrained import is_pretrained_model, loaded_parameters
from stillsame.targets.heads import Loaded, dropped_head, head_findings, with_head
from stillsame.targets.seeding import seeded
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Repository, Target, Trust
from stillsame.wording import count, listing, suggestion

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


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        problem = (
            "is not installed" if error.name == "transformers" else f"fails to import ({one_line(error)})"
        )
        raise UsageError(
            f"This target needs transformers, which {problem}. "
            "Install stillsame with its hf extra: pip install '.[hf]' in a clone."
        ) from None
    return transformers


def is_transformers_model(model: object) -> bool:
    """Also one that is called alike and has its config: under an adapter, or with pooling after it."""
    if isinstance(model, RemoteModel):
        return hasattr(model, "main_input_name")
    if is_sentence_model(model):
        return getattr(model, "transformers_model", None) is not None
    return is_pretrained_model(under_adapter(model))


def is_sentence_model(model: object) -> bool:
    return _is_a(model, "stillsame.targets.libraries.sentence_model", "SentenceModel")


def under_adapter(model: Any) -> Any:
    return model.get_base_model() if _is_a(model, "peft", "PeftModel") else model


def _is_a(model: object, module: str, name: str) -> bool:
    # If its module was never imported, no such model exists, and importing it takes seconds.
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def load_pretrained(spec: TargetSpec, trust: Trust, head: Any = None) -> Target:
    """`head` is a class to load it with, in place of the one that its config names."""
    location = options_in(spec.arguments, REPOSITORY_OPTIONS)
    options = options_in(spec.arguments, MODEL_OPTIONS)
    options["dtype"] = dtype_named(options.get("dtype", "float32"))
    may_resize = options.pop("ignore_mismatched_sizes", False)
    # Always explicit: left unset, transformers asks at the terminal.
    repository = Repository(spec.location, {**location, "trust_remote_code": trust.remote_code})

    with hub_switches(trust):
        config = load_config(repository, trust)
        notes = apply_settings(config, spec.arguments)
        attention = options.get("attn_implementation", config._attn_implementation)
        check_attention(attention, remote_code=trust.remote_code)
        model_class = head or _model_class(config, repository, trust, notes)
        if not trust.pickle:
            _require_safetensors(repository.name, location, options.get("variant"))

        def load(model_class: Any) -> Loaded:
            with seeded(), explained(f"{spec.label} could not be built", "Check its files and arguments."):
                return Loaded(
                    *model_class.from_pretrained(
                        repository.name,
                        config=config,
                        use_safetensors=None if trust.pickle else True,
                        weights_only=not trust.pickle,
                        ignore_mismatched_sizes=True,  # refused below, with the shapes
                        output_loading_info=True,
                        **repository.options,
                        **options,
                    )
                )

        loaded = load(model_class)
        if head is None and dropped_head(loaded) and (whole := with_head(config, load)):
            loaded, name = whole, type(whole.model).__name__
            notes.append(f"The config of {repository.name} names no task head; its weights fit {name}.")
        elif head is None and model_class is import_transformers().AutoModel:
            notes.append(
                f"The config of {repository.name} names no known task head, so the base model was used."
            )
    model, loading = loaded
    notes.extend(loading_notes(spec.label, loading, may_resize=may_resize))
    findings = [] if head else head_findings(spec.label, loaded)
    filled = loaded_parameters(model, loading["missing_keys"])
    return Target(spec, model.eval(), repository=repository, findings=findings, notes=notes, loaded=filled)


@contextmanager
def hub_switches(trust: Trust) -> Iterator[None]:
    # Given pickled weights, transformers asks a service on the hub to convert them.
    switches = {"DISABLE_SAFETENSORS_CONVERSION": "1"}
    if not trust.remote_code:
        switches["USE_HUB_KERNELS"] = "NO"  # transformers 5 fetches and runs kernels by default
    before = {name: os.environ[name] for name in switches if name in os.environ}
    os.environ.update(switches)
    try:
        yield
    finally:
        for name in switches:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    # transformers raises every type of exception for a bad name, file or setting.
    try:
        yield
    except Exception as error:
        raise UsageError(f"{problem} ({one_line(error, 180)}).\n{remedy}") from error


def load_config(repository: Repository, trust: Trust) -> Any:
    transformers = import_transformers()
    name = repository.name
    with explained(
        f"{name} could not be found or read",
        "Check the name or path and the connection; a private or gated model needs HF_TOKEN.",
    ):
        raw, _ = transformers.PretrainedConfig.get_config_dict(name, **repository.options)
    if not raw:
        raise UsageError(f"{name} has no config.json. Give a model that was written by save_pretrained().")
    model_type = raw.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" in raw and not trust.remote_code:
            raise _needs_remote_code(name)
        if "auto_map" not in raw and model_type:
            raise UsageError(
                f"transformers {transformers.__version__} does not know the model type {model_type!r} "
                f"of {name}. Upgrade transformers."
            )
    with explained(f"The config of {name} could not be read", "Check its config.json."):
        return transformers.AutoConfig.from_pretrained(name, **repository.options)


def _model_class(config: Any, repository: Repository, trust: Trust, notes: list[str]) -> Any:
    transformers = import_transformers()
    architecture = next(iter(config.architectures or ()), "")
    for auto_class, reference in getattr(config, "auto_map", {}).items():
        if str(reference).endswith(f".{architecture}") and hasattr(transformers, auto_class):
            if trust.remote_code:
                return getattr(transformers, auto_class)
            if not hasattr(transformers, architecture):
                raise _needs_remote_code(repository.name)
            notes.append(
                f"{repository.name} brings its own {architecture}, which needs --trust-remote-code; "
                "the one in transformers was used."
            )
    with explained(f"{architecture} could not be imported", "Install what it needs."):
        model_class = getattr(transformers, architecture, None)
    return model_class if hasattr(model_class, "from_pretrained") else transformers.AutoModel


def _needs_remote_code(name: str) -> UsageError:
    return UsageError(
        f"{name} runs its own Python code. Read it, then pass --trust-remote-code if you trust it."
    )


def _require_safetensors(name: str, location: dict[str, Any], variant: str | None) -> None:
    fetch = import_transformers().utils.cached_file
    tag = f".{variant}" if variant else ""
    with explained(f"The weights of {name} could not be fetched", "Check the connection."):
        found = any(
            fetch(name, file, _raise_exceptions_for_missing_entries=False, **location)
            for file in (f"model{tag}.safetensors", f"model.safetensors.index{tag}.json")
        )
    if not found:
        raise UsageError(
            f"{name} has no weights in safetensors, and unpickling others could run code. "
            "If it has a pytorch_model.bin that you trust, pass --trust-pickle."
        )


def loading_notes(label: str, loading: dict[str, Any], *, may_resize: bool) -> Iterator[str]:
    # transformers 4 lists names; 5 lists each name with both shapes.
    resized = sorted((entry,) if isinstance(entry, str) else entry for entry in loading["mismatched_keys"])
    if resized and not may_resize:
        key, *shapes = resized[0]
        sizes = f" ({list(shapes[0])} saved, {list(shapes[1])} wanted)" if shapes else ""
        raise UsageError(
            f"The saved weights of {label} do not fit its settings, first at {key}{sizes}. "
            "Leave the sizes as they are, or add ignore_mismatched_sizes=true to draw those weights anew."
        )
    if drawn := sorted({*loading["missing_keys"], *(entry[0] for entry in resized)}):
        yield (
            f"The checkpoint of {label} lacks {count(len(drawn), 'weight')}, drawn at random under a fixed "
            f"seed instead: {listing(drawn, limit=3)}."
        )
    if unused := sorted(loading["unexpected_keys"]):
        yield f"{label} leaves {count(len(unused), 'saved weight')} unused: {listing(unused, limit=3)}."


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
