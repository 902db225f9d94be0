"""What llama.cpp and its converter do for each architecture, beyond renaming tensors.

Each entry is held against the real engine by tests/deployed/test_llama_cpp.py.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stillsame.core.tensors import Values

Settings = Mapping[str, Any]
"""By GGUF key, without the architecture's prefix."""


@dataclass(frozen=True, eq=False)
class Layout:
    """How the converter stores one tensor."""

    order: Values | None = None
    """The source's rows, in the order that the file has them."""
    transposed: bool = False
    offset: float = 0.0

    def stored(self, values: Values) -> Values:
        values = values.T if self.transposed else values
        values = values if self.order is None else values[self.order]
        return values + np.float32(self.offset) if self.offset else values

    def restored(self, values: Values) -> Values:
        values = values - np.float32(self.offset) if self.offset else values
        values = values if self.order is None else values[np.argsort(self.order)]
        return values.T if self.transposed else values


PLAIN = Layout()


def interleaved(role: str, settings: Settings) -> Layout:
    """transformers rotates the two halves of a head against each other, and llama.cpp here neighbours."""
    heads = {"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"}.get(role.split(".")[0])
    width = settings.get("attention.key_length")
    if heads is None or type(settings.get(heads)) is not int or type(width) is not int or width % 2:
        return PLAIN
    return Layout(np.arange(settings[heads] * width).reshape(-1, 2, width // 2).swapaxes(1, 2).reshape(-1))


def norms_plus_one(role: str, settings: Settings) -> Layout:
    return Layout(offset=1.0) if role.endswith("norm.weight") else PLAIN


def _conv1d(role: str, settings: Settings) -> Layout:
    turned = role in ("attn_qkv.weight", "attn_output.weight", "ffn_up.weight", "ffn_down.weight")
    return Layout(transposed=True) if turned else PLAIN


def _heads_apart(role: str, settings: Settings) -> Layout:
    """From q, k and v of each head in turn, to all of q, then k, then v."""
    if not role.startswith("attn_qkv."):
        return PLAIN
    rows = np.arange(3 * settings["embedding_length"]).reshape(settings["attention.head_count"], 3, -1)
    return Layout(rows.swapaxes(0, 1).reshape(-1))


def _gemma_scale(largest: int) -> Callable[[Settings], float]:
    """llama.cpp tells the 27B model, which scales its queries otherwise, by its number of layers."""

    def scalar(settings: Settings) -> float:
        if settings["block_count"] == largest:
            return int(settings["embedding_length"] // settings["attention.head_count"])
        return int(settings["attention.key_length"])

    return scalar


@dataclass(frozen=True)
class Architecture:
    model_types: tuple[str, ...]
    """Those of transformers that convert to it. A file alone runs as the first, or the last with experts."""
    fixed: Mapping[str, Any]
    """By config name, what llama.cpp computes with whatever the source model says."""
    layout: Callable[[str, Settings], Layout] = lambda role, settings: PLAIN
    keys: Mapping[str, Any] = field(default_factory=dict)
    """The settings that it reads beyond the usual ones, with what it takes where the file has none."""


TANH_GELU = "gelu_pytorch_tanh"
_SILU = {"hidden_act": "silu", "sliding_window": None}
_TANH = {"hidden_act": TANH_GELU, "sliding_window": None}

ARCHITECTURES = {
    "llama": Architecture(("llama", "mistral", "mixtral"), _SILU, interleaved),
    "smollm3": Architecture(("smollm3",), _SILU, interleaved),
    "granite": Architecture(
        ("granite",),
        _SILU,
        interleaved,
        {"embedding_scale": 1.0, "residual_scale": 1.0, "logit_scale": 1.0, "attention.scale": None},
    ),
    "qwen2": Architecture(("qwen2",), _SILU),
    "qwen3": Architecture(("qwen3",), _SILU),
    "qwen2moe": Architecture(("qwen2_moe",), {"hidden_act": "silu", "norm_topk_prob": False}),
    "qwen3moe": Architecture(("qwen3_moe",), {**_SILU, "norm_topk_prob": True}),
    "phi2": Architecture(("phi",), _TANH),
    "phi3": Architecture(("phi3",), _SILU),
    "olmo2": Architecture(("olmo2",), _SILU),
    "stablelm": Architecture(("stablelm",), _SILU),
    "starcoder2": Architecture(("starcoder2",), _TANH),
    "nemotron": Architecture(("nemotron",), {"hidden_act": "relu2"}, norms_plus_one),
    "gemma": Architecture(("gemma",), _TANH, norms_plus_one),
    "gemma2": Architecture(
        ("gemma2",),
        {"hidden_activation": TANH_GELU, "query_pre_attn_scalar": _gemma_scale(46)},
        norms_plus_one,
        {"attention.sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
    "gemma3": Architecture(
        ("gemma3_text",),
        {"hidden_activation": TANH_GELU, "query_pre_attn_scalar": _gemma_scale(62)},
        norms_plus_one,
        {"attention.sliding_window": None, "rope.freq_base_swa": 10000.0},
    ),
    "gpt2": Architecture(
        ("gpt2",),
        {
            "activation_function": TANH_GELU,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        _conv1d,
    ),
    "gptneox": Architecture(("gpt_neox",), _TANH, _heads_apart, {"use_parallel_residual": True}),
}
UNKNOWN = Architecture((), {})


def role_of(tensor: str) -> str:
    """A tensor's name without its layer: `attn_q.weight` for `blk.3.attn_q.weight`."""
    return tensor.split(".", 2)[-1] if tensor.startswith("blk.") else tensor
