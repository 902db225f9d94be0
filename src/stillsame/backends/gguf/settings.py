"""Translates between a GGUF file's settings and a transformers config, in both directions."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from stillsame.backends.gguf.architectures import TANH_GELU, Architecture, Settings
from stillsame.backends.gguf.file import GgufFile

HEAD_WIDTH, ROTATED, ROPE_BASE = "attention.key_length", "rope.dimension_count", "rope.freq_base"
ROPE_SCALING = "rope.scaling"
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

# With the names that configs have for each. `rope` stands for wherever the config keeps its rope settings.
SIZES = {
    "block_count": ("num_hidden_layers",),
    "embedding_length": ("hidden_size",),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "attention.head_count": ("num_attention_heads",),
    "attention.head_count_kv": ("num_key_value_heads",),
    HEAD_WIDTH: ("head_dim",),
    "expert_count": ("num_local_experts", "num_experts"),
}
_USUAL = {
    **SIZES,
    "context_length": ("max_position_embeddings",),
    "expert_used_count": ("num_experts_per_tok",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps"),
    ROPE_BASE: ("rope.rope_theta", "rope_theta", "rotary_emb_base"),
}
_NAMES = {
    **_USUAL,
    "attention.sliding_window": ("sliding_window",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "rope.freq_base_swa": ("rope_parameters.sliding_attention.rope_theta", "rope_local_base_freq"),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling",),
    "attention.scale": ("attention_multiplier",),
    "use_parallel_residual": ("use_parallel_residual",),
}
_ROTATED_SHARE = ("rope.partial_rotary_factor", "partial_rotary_factor", "rotary_pct")
_SYNONYMS = {"swish": "silu", "gelu_new": TANH_GELU, "gelu_fast": TANH_GELU}


@dataclass(frozen=True)
class RopeScaling:
    type: str = "none"
    """Or linear, yarn, or `factors`: a divisor for each frequency, as Llama 3.1 and Phi-3 have."""
    factor: float = 1.0
    """For `factors`, that of the attention."""
    original_length: int = 0
    short: tuple[float, ...] = ()
    long: tuple[float, ...] = ()

    def __str__(self) -> str:
        if self.type == "factors":
            attention = f" with attention factor {self.factor:g}" if self.factor != 1 else ""
            return f"frequency factors up to {max(self.long):g} (sum {sum(self.long):g}){attention}"
        beyond = f" beyond {self.original_length:,} tokens" if self.original_length else ""
        return "none" if self.type == "none" else f"{self.type} by {self.factor:g}{beyond}"


def same_setting(a: Any, b: Any) -> bool:
    """A file holds its numbers in float32."""
    if isinstance(a, RopeScaling) and isinstance(b, RopeScaling):
        x, y = ([side.factor, side.original_length, *side.short, *side.long] for side in (a, b))
        # Each side works its factors out in float32, in a dozen steps.
        return a.type == b.type and len(x) == len(y) and bool(np.allclose(x, y, 2**-18, 0))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return a == b or (float in (type(a), type(b)) and math.isclose(a, b, rel_tol=2**-23))
    return bool(a == b)


def settings_of_file(file: GgufFile, architecture: Architecture) -> dict[str, Any]:
    """Those that llama.cpp would run with. What it fixes for the architecture is under the config's name."""
    given = {key: value for key, value in file.settings.items() if not key.startswith(f"{ROPE_SCALING}.")}
    settings = _with_head_sizes({ROPE_BASE: 10000.0, **architecture.keys, **given})
    if "attention.scale" in architecture.keys and not settings["attention.scale"]:
        settings["attention.scale"] = settings.get(HEAD_WIDTH, 1) ** -0.5
    fixed = {name: v(settings) if callable(v) else v for name, v in architecture.fixed.items()}
    return {**settings, **fixed, ROPE_SCALING: _scaling_of_file(file)}


def _with_head_sizes(settings: dict[str, Any]) -> dict[str, Any]:
    heads, width = settings.get("attention.head_count"), settings.get("embedding_length")
    if type(heads) is int and type(width) is int and heads:
        settings.setdefault("attention.head_count_kv", heads)
        settings.setdefault(ROTATED, settings.setdefault(HEAD_WIDTH, width // heads))
    return settings


def _scaling_of_file(file: GgufFile) -> RopeScaling:
    def number(key: str) -> float:
        value = file.settings.get(f"{ROPE_SCALING}.{key}")
        return value if isinstance(value, int | float) and math.isfinite(value) else 0

    both, short, long = (
        tuple(file.tensors[name].read(0, min(file.tensors[name].size, 1024)).tolist())
        if name in file.tensors
        else ()
        for name in ROPE_TENSORS
    )
    original = int(number("original_context_length"))
    if both:
        return RopeScaling("factors", 1.0, 0, both, both)
    if short and long:
        return RopeScaling("factors", number("attn_factor") or 1.0, original, short, long)
    kind, factor = str(file.settings.get(f"{ROPE_SCALING}.type", "linear")), number("factor")
    if kind == "none" or factor in (0, 1):
        return RopeScaling()
    if kind == "yarn":
        return RopeScaling(kind, factor, original or file.settings.get("context_length", 0))
    return RopeScaling(kind, factor)


def settings_of_config(config: Any, architecture: Architecture) -> dict[str, Any]:
    """What a correct file would hold."""
    names = {key: _NAMES[key] for key in (*_USUAL, *architecture.keys)}
    names |= {name: (name,) for name in architecture.fixed}
    settings = {}
    for key, candidates in names.items():
        if (place := _place(config, candidates)) is not None:
            value = _get(*place)
            if value is not None or key not in _USUAL:
                settings[key] = _SYNONYMS.get(value, value) if isinstance(value, str) else value
    if "sliding_window" in settings and "sliding_attention" not in _layer_types(config):
        del settings["sliding_window"]
    settings = _with_head_sizes(settings)
    if ROPE_BASE not in settings or ROTATED not in settings:
        return {key: value for key, value in settings.items() if key != ROTATED}
    if (share := _place(config, _ROTATED_SHARE)) is not None:
        settings[ROTATED] = int(settings[HEAD_WIDTH] * (_get(*share) or 1))
    return {**settings, ROPE_SCALING: _scaling_of_config(config, settings)}


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["sliding_attention"]


def _scaling_of_config(config: Any, settings: Settings) -> RopeScaling:
    rope = _rope(config) or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    longest = config.max_position_embeddings
    original = rope.get("original_max_position_embeddings") or getattr(
        config, "original_max_position_embeddings", longest
    )
    if kind == "llama3":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled = ROPE_INIT_FUNCTIONS[kind](config, "cpu")[0].double().numpy()
        factors = tuple((settings[ROPE_BASE] ** (-np.arange(len(scaled)) / len(scaled)) / scaled).tolist())
        return RopeScaling("factors", 1.0, 0, factors, factors)
    if kind == "longrope":
        stretch = max(rope.get("factor") or longest / original, 1)
        attention = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch) / math.log(original))
        short, long = tuple(rope["short_factor"]), tuple(rope["long_factor"])
        return RopeScaling("factors", attention, original, short, long)
    if kind in ("default", "dynamic") or rope.get("factor") == 1:  # dynamic acts only past the context
        return RopeScaling()
    return RopeScaling(kind, rope.get("factor") or longest / original, original if kind == "yarn" else 0)


def config_name(config: Any, key: str) -> str:
    """What the source model calls a setting."""
    if key in (ROPE_SCALING, ROTATED):
        return "rope_scaling" if key == ROPE_SCALING else "partial_rotary_factor"
    place = _place(config, _NAMES.get(key, (key,)))
    return key if place is None else place[1]


def configured(config: Any, settings: Settings, architecture: Architecture) -> Any:
    """A copy of the config that computes as a file with these settings does."""
    whole = copy.deepcopy(config)
    config = whole.get_text_config()
    present = settings_of_config(config, architecture)
    for key in present.keys() & settings.keys() - {ROTATED, ROPE_SCALING}:
        if (place := _place(config, _NAMES.get(key, (key,)))) is not None:
            _set(*place, float(settings[key]) if type(present[key]) is float else settings[key])
    if "sliding_window" in present and hasattr(config, "layer_types"):
        config.layer_types = ["full_attention"] * config.num_hidden_layers
    if ROTATED in present and settings[ROTATED] != present[ROTATED]:
        place = _place(config, _ROTATED_SHARE) or (_rope(config) or config, "partial_rotary_factor")
        _set(*place, settings[ROTATED] / settings[HEAD_WIDTH])
    if ROPE_SCALING in present:
        _set_scaling(config, settings[ROPE_SCALING])
    return whole


def _set_scaling(config: Any, scaling: RopeScaling) -> None:
    new: dict[str, Any] = {"rope_type": "default"}
    if scaling.type == "factors":
        new = {"rope_type": "longrope", "attention_factor": scaling.factor, "factor": 1.0}
        new |= {"short_factor": list(scaling.short), "long_factor": list(scaling.long)}
    elif scaling.type != "none":
        new = {"rope_type": scaling.type, "factor": float(scaling.factor)}
    if scaling.type in ("factors", "yarn"):
        new["original_max_position_embeddings"] = scaling.original_length or config.max_position_embeddings
    if getattr(config, "rope_parameters", None):
        rope = _rope(config) or {}
        kept: dict[str, Any] = {
            name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope
        }
        rope.clear()
        rope.update(kept, **new)
    else:  # transformers 4
        config.rope_scaling = None if scaling.type == "none" else new


def _rope(config: Any) -> dict[str, Any] | None:
    rope: dict[str, Any] | None = getattr(config, "rope_parameters", None)
    rope = rope or getattr(config, "rope_scaling", None)
    return rope and rope.get("full_attention", rope)


def _place(config: Any, names: tuple[str, ...]) -> tuple[Any, str] | None:
    """The config or dict that holds the first of these names that is there, and that name."""
    for name in names:
        *parents, last = name.split(".")
        holder = config
        for parent in parents:
            holder = _rope(holder) if parent == "rope" else _get(holder, parent)
        if last in holder if isinstance(holder, dict) else hasattr(holder, last):
            return holder, last
    return None


def _get(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)


def _set(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, dict):
        holder[name] = value
    elif getattr(holder, name, None) != value:  # some are read-only, being worked out from the others
        setattr(holder, name, value)


def config_of_file(settings: Settings, architecture: Architecture, vocabulary: int) -> Any:
    """For a file with no source model beside it. Its tensors supply the sizes that are not settings."""
    from transformers import AutoConfig

    model_type = architecture.model_types[-1 if settings.get("expert_count") else 0]
    tokens = {f"{name}_token_id": None for name in ("pad", "bos", "eos")}
    default = AutoConfig.for_model(model_type, **tokens)
    sizes = {config_name(default, key): settings[key] for key in SIZES if settings.get(key)}
    sizes = {_NAMES[name][0] if name in SIZES else name: size for name, size in sizes.items()}
    config = AutoConfig.for_model(model_type, vocab_size=vocabulary, **sizes, **tokens)
    return configured(config, settings, architecture)
