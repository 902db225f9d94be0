"""The GPT-2 of examples/, against transformers' own."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("transformers")

import torch
import transformers
from nets import gist

import stillsame

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt2_port.py"))
SLIPS = {
    "gelu": ("activation-variant", "transformer.h.0.mlp.act"),
    "epsilon": ("norm-epsilon", "transformer.h.0.ln_1"),
    "transpose": ("transposed-weights", "transformer.h.0.attn.c_proj"),
    "qkv": ("projection-order", "transformer.h.0.attn.c_attn"),
    "positions": ("position-offset", "transformer.wpe"),
    "scale": ("constant-factor", "transformer.h.0.attn"),
}


def small(attention="sdpa"):
    settings = {
        "vocab_size": 60,
        "n_embd": 24,
        "n_layer": 3,
        "n_head": 2,
        "n_positions": 32,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    config = transformers.GPT2Config(
        **settings, use_cache=False, initializer_range=0.2, attn_implementation=attention
    )
    return transformers.GPT2LMHeadModel(config).eval(), torch.randint(60, (2, 9))


def compare(model, inputs, *slips):
    return stillsame.compare(model, EXAMPLE["convert"](model, slips), inputs)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("slip", SLIPS)
def test_each_slip_is_located_and_named(slip, attention):
    assert gist(compare(*small(attention), slip)) == (*SLIPS[slip], True)


def test_independent_slips_are_all_reported():
    report = compare(*small(), "gelu", "transpose", "positions")
    expected = [(*SLIPS[slip], True) for slip in ("positions", "transpose", "gelu")]
    assert [(f.kind, f.where, f.confirmed) for f in report.findings] == expected
    assert report.findings[2].evidence["also_at"] == ["transformer.h.1.mlp.act", "transformer.h.2.mlp.act"]


@pytest.fixture(scope="module")
def real():
    return EXAMPLE["original"]()


@pytest.mark.hub
def test_with_the_real_weights_it_is_the_same(real):
    assert compare(*real).verdict == "same"


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("slip", ["gelu", "epsilon", "transpose"])
def test_slips_with_the_real_weights(real, slip):
    assert gist(compare(*real, slip)) == (*SLIPS[slip], True)
