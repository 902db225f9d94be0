"""transformers' outputs and caches, on small models built from their configs."""

import copy

import pytest

pytest.importorskip("transformers")

import torch
import transformers
from nets import gist, only_finding, statuses

import stillsame

SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}


def build(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **SIZES, num_key_value_heads=2, pad_token_id=0, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def padded(side):
    mask = (torch.arange(9) < torch.tensor([[9], [6]])).long()
    return {
        "input_ids": torch.randint(1, 99, (2, 9)),
        "attention_mask": mask if side == "right" else mask.flip(1),
    }


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2"])
def test_eager_and_fused_attention_are_the_same(kind, dtype, side):
    a, b = (build(kind, attn_implementation=name).to(dtype) for name in ("eager", "sdpa"))
    assert stillsame.compare(a, b, padded(side)).verdict == "same"


def test_a_fault_that_reaches_the_cache_is_one_finding(monkeypatch):
    a, b = build("llama", attn_implementation="eager"), build("llama", attn_implementation="sdpa")
    for layer in b.model.layers:
        layer.self_attn.__class__ = type("Unrotated", (type(layer.self_attn),), {"forward": without_rotation})
    finding = only_finding(stillsame.compare(a, b, padded("right")))
    assert (finding.where, finding.confirmed) == ("model.layers.0.self_attn", True)
    assert finding.evidence["also_at"] == ["model.layers.1.self_attn"]


def without_rotation(self, hidden_states, position_embeddings, **kwargs):
    cos, sin = position_embeddings
    return type(self).__base__.forward(self, hidden_states, (cos * 0 + 1, sin * 0), **kwargs)


def test_a_cache_given_as_input_is_left_as_it_was():
    a = build("llama")
    b = copy.deepcopy(a)
    b.model.layers[1].input_layernorm.variance_epsilon = 1e-4
    with torch.no_grad():
        cache = a(torch.randint(99, (2, 4))).past_key_values
    inputs = {"input_ids": torch.randint(99, (2, 1)), "past_key_values": cache}
    assert statuses(stillsame.compare(a, a, inputs)) == {"outputs": "identical"}
    assert gist(stillsame.compare(a, b, inputs))[1:] == (
        "model.layers.1.input_layernorm.variance_epsilon",
        True,
    )
    assert cache.get_seq_length() == 4


def test_a_change_in_a_mixture_of_experts_is_found_in_bfloat16():
    a, b = (build("mixtral", attn_implementation=name).bfloat16() for name in ("eager", "sdpa"))
    b.model.norm.variance_epsilon *= 1.1
    assert only_finding(stillsame.compare(a, b, padded("right"))).where == "model.norm.variance_epsilon"
