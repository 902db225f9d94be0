"""Fixtures for the tests of targets and of the command: real files in a folder of their own."""

import sys
import textwrap
from pathlib import Path

import pytest
import torch

TEXT = {"vocab_size": 60, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
SEQ2SEQ = {
    "d_model": 16,
    "decoder_start_token_id": 1,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
}
VISION = {**ENCODER, "image_size": 16, "patch_size": 8}
TINY_MODELS = {
    "GPT2LMHeadModel": {**TEXT, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "GPT2ForSequenceClassification": {"vocab_size": 60, "n_embd": 16, "n_layer": 1, "n_head": 2},
    "LlamaForCausalLM": {**TEXT, **ENCODER},
    "RobertaForMaskedLM": {**TEXT, **ENCODER, "pad_token_id": 1, "max_position_embeddings": 12},
    "T5ForConditionalGeneration": {**TEXT, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1},
    "BartForSequenceClassification": {**TEXT, **SEQ2SEQ},
    "ViTForImageClassification": {**VISION, "num_channels": 1},
    "CLIPModel": {"text_config": {**TEXT, **ENCODER}, "vision_config": VISION},
    "WhisperForConditionalGeneration": {**TEXT, **SEQ2SEQ, "num_mel_bins": 8, "max_source_positions": 20},
    "Wav2Vec2ForCTC": {**TEXT, **ENCODER, "conv_dim": (8,) * 7, "num_conv_pos_embedding_groups": 2},
}

MLP = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self, width=8, approximate="none", bias=True):
            super().__init__()
            self.first = nn.Linear(4, width, bias=bias)
            self.act = nn.GELU(approximate)
            self.last = nn.Linear(width, 2)

        def forward(self, x):
            return self.last(self.act(self.first(x)))

    def build(width=8, approximate="none", bias=True):
        return Net(width, approximate, bias).eval(), torch.randn(3, 4)

    def bare():
        return Net().eval()
"""


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """An empty current folder with mlp.py in it. What is imported from there is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("mlp.py", MLP)
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def save_tiny(workspace):
    """Saves a small transformers model with random weights and no tokenizer, and gives its folder."""
    transformers = pytest.importorskip("transformers")

    def save(architecture="GPT2LMHeadModel", dtype=torch.float32):
        model_class = getattr(transformers, architecture)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = model_class(model_class.config_class(**TINY_MODELS[architecture]))
        model.to(dtype).save_pretrained(workspace / "tiny")
        return "tiny"

    return save


def save_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<s>", "</s>", "<unk>", "The", "in", "and", "once", "café", "one", "two", "three"]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>").save_pretrained(folder)
