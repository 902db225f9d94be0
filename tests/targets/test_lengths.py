"""The `length` check: differences that only a long, lone or left-padded input shows."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from targets.target_fixtures import ENCODER, TEXT, write
from torch import nn

import stillsame
from stillsame.checks.length import search
from stillsame.cli import main

pytestmark = pytest.mark.usefixtures("workspace")


def length_check(report):
    return next(check for check in report.checks if check.name == "length")


@pytest.fixture
def mistral():
    transformers = pytest.importorskip("transformers")
    config = transformers.MistralConfig(**TEXT, **ENCODER, num_key_value_heads=2, sliding_window=None)
    transformers.MistralForCausalLM(config).save_pretrained("model")
    return "model"


def test_a_window_is_found_and_narrowed_down_and_its_input_saved(mistral):
    windowed = f"{mistral},sliding_window=100"
    (finding,) = stillsame.compare(f"{mistral},use_cache=false", f"{windowed},use_cache=false").findings[-1:]
    assert finding.confirmed
    assert "sliding_window" in finding.message
    assert main(["compare", mistral, windowed, "--repro", "found"]) == 1
    assert (
        "equal up to 100 tokens, differs from 101, just past sliding_window=100"
        in Path("found/finding.txt").read_text()
    )
    assert np.load("found/inputs.npz")["input_ids"].shape == (1, 101)
    assert stillsame.compare(mistral, windowed, "found/inputs.npz").findings[0].check == "outputs"


def test_an_equal_window_is_passed_with_other_attention(mistral):
    windowed = f"{mistral},sliding_window=100"
    check = length_check(stillsame.compare(windowed, f"{windowed},attn_implementation=eager"))
    assert check.status == "rounding"
    assert check.reason == "compared with one row alone, with left padding and on 116 tokens"


def test_a_state_space_model_is_run_past_its_first_chunk():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_heads": 2, "head_dim": 16, "state_size": 4, "n_groups": 1}
    config = transformers.Mamba2Config(vocab_size=64, num_hidden_layers=1, chunk_size=40, **sizes)
    transformers.Mamba2ForCausalLM(config).save_pretrained("model")
    assert length_check(stillsame.compare("model", "model")).reason.endswith("on 56 tokens")


def test_a_window_that_costs_too_much_is_undecided_until_it_is_reached(mistral, monkeypatch):
    monkeypatch.setitem(search._MOST_TOKENS, True, 50)
    sides = f"{mistral},use_cache=false", f"{mistral},use_cache=false,sliding_window=100"
    check = length_check(stillsame.compare(*sides))
    assert (check.status, check.reason[-21:]) == ("inconclusive", "pass --max-length 116")
    assert length_check(stillsame.compare(*sides, max_length=116)).status == "differs"


PORT = """
    import torch, transformers

    def build(slip):
        model = transformers.AutoModelForCausalLM.from_pretrained("model")
        attention = model.model.layers[0].self_attn
        plain = attention.forward

        def forward(hidden_states, **given):
            rows, length, _ = hidden_states.shape
            mask = given["attention_mask"]
            if slip == "left" and mask is not None and length > 1:
                given["attention_mask"] = torch.ones_like(mask).tril()
            if (slip, rows) == ("alone", 1) or (slip, length) == ("decoding", 1):
                hidden_states = hidden_states * 1.01
            return plain(hidden_states, **given)

        attention.forward = forward
        return model
"""


@pytest.mark.parametrize(
    ("slip", "when"),
    [("left", "with left padding"), ("alone", "with one row alone"), ("decoding", "when decoding")],
)
def test_a_slip_that_the_first_batch_hides(mistral, slip, when):
    write("port.py", PORT)
    report = stillsame.compare(mistral, f"port.py:build,slip={slip}", search=slip == "decoding")
    assert (report.findings[0].check, report.findings[0].evidence["when"][: len(when)]) == ("length", when)
    assert report.findings[0].where.startswith("model.layers.0.self_attn")


def test_a_search_finds_nothing_in_a_sound_port_and_states_its_budget(mistral):
    write("port.py", PORT)
    check = length_check(stillsame.compare(mistral, "port.py:build,slip=none", search=True, max_length=40))
    assert check.status == "identical"
    for words in ("when decoding", "up to 33 rows", "up to 40 tokens", "60 s"):
        assert words in check.reason


class Chunked(nn.Module):
    """Past `most` along one axis, it goes wrong."""

    def __init__(self, layer, axis, most):
        super().__init__()
        self.layer, self.wrong = layer, lambda x: x.shape[axis] > most

    def forward(self, x):
        return self.layer(x) * (1.01 if self.wrong(x) else 1)


@pytest.mark.parametrize(
    ("layer", "shape", "axis", "most", "words"),
    [
        (nn.Linear(3, 2), (2, 10, 3), 1, 77, "equal up to 77 positions, differs from 78"),
        (nn.Linear(3, 2), (2, 3), 0, 12, "equal up to 12 rows, differs from 13"),
        (nn.Conv2d(3, 2, 3), (2, 3, 8, 8), 3, 15, "on an image of 8x16"),
    ],
)
def test_a_search_on_any_module(layer, shape, axis, most, words):
    a, x = Chunked(layer, axis, 10**6), torch.randn(shape)
    b = Chunked(copy.deepcopy(layer), axis, most)
    assert stillsame.compare(a, b, x).verdict == "same"
    assert length_check(stillsame.compare(a, b, x, search=True)).reason == words
    assert stillsame.compare(a, copy.deepcopy(a), x, search=True, max_length=100).verdict == "same"


def test_a_change_that_only_a_pair_of_texts_shows():
    transformers = pytest.importorskip("transformers")
    model = transformers.BertModel(transformers.BertConfig(**TEXT, **ENCODER))
    model.save_pretrained("model")
    model.embeddings.token_type_embeddings.weight.data[1] *= 2
    model.save_pretrained("edited")
    assert "with a second segment" in length_check(stillsame.compare("model", "model")).reason
    (finding,) = stillsame.compare("model", "edited").findings
    assert finding.where == "embeddings.token_type_embeddings.weight"
    assert finding.evidence["when"] == "with a second segment"
