"""Weights that a checkpoint gives no values."""

import json
import sys

import pytest

import stillsame
from stillsame.cli.entry import main


@pytest.mark.parametrize(
    "python", [[], pytest.param(["--python", "-", "--python", sys.executable], marks=pytest.mark.slow)]
)
def test_weights_that_a_checkpoint_left_unloaded_are_a_finding_on_that_side(python, tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_embd=16, n_head=2, n_layer=1, n_positions=32)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    tied, untied = f"hf:{tmp_path}", f"hf:{tmp_path},tie_word_embeddings=false"
    main(["compare", tied, untied, *python, "--json"])
    found = json.loads(capsys.readouterr().out)["findings"][0]
    assert (found["kind"], found["where"], found["confirmed"]) == ("missing-keys", "lm_head.weight", True)
    assert found["message"].startswith("in b, lm_head.weight got no values")
    if not python:
        assert stillsame.compare(untied, untied).verdict == "same"
