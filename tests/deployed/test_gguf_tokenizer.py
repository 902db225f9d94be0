"""The tokenizer that is rebuilt from a file splits texts as llama.cpp's own does."""

import json
import subprocess
import unicodedata

import gguf
import pytest
import tokenizers
import transformers

import stillsame
from deployed.gguf_files import llama_program, tiny_folder, write_gguf
from stillsame.backends.gguf.file import open_gguf
from stillsame.backends.gguf.tokenizer import RULES
from stillsame.checks.gguf.stages import FileStages
from stillsame.stages.probes import TEXTS

TEXT = "<|im_start|>".join(TEXTS) + " x  12 I'M.\n\n/y"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def by_llama_cpp(file, text=TEXT):
    command = [
        llama_program("llama-tokenize"),
        "-m",
        file,
        "--ids",
        "--stdin",
        "--no-escape",
        "--log-disable",
    ]
    return json.loads(subprocess.run(command, input=text.encode(), check=True, capture_output=True).stdout)


def trained(splitter, **options):
    """Its tokens span every boundary that a pre-tokenizer might set, so any other split shows."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = splitter
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, show_progress=False, max_token_length=5, **options
    )
    tokenizer.train_from_iterator(TEXT.split("<|im_start|>"), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), model["merges"]


@pytest.fixture(scope="module")
def byte_level():
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = trained(splitter, special_tokens=SPECIAL, initial_alphabet=splitter.alphabet())
    return {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.token_type": [3 if token in SPECIAL else 1 for token in tokens],
        "tokenizer.ggml.add_bos_token": None,
    }


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if number else [])
        for rule in RULES
        for number, name in enumerate(rule.names.split())
    ],
)
def test_each_pre_tokenizer(tiny, byte_level, tmp_path, name):
    file = write_gguf(tiny(), tmp_path / "m.gguf", metadata={**byte_level, "tokenizer.ggml.pre": name})
    # For these llama.cpp b9222 splits at combining marks, which is no fault of a file.
    by_case = name in ("tekken", "gpt-4o", "llama4", "minimax-m2")
    text = "".join(c for c in TEXT if not (by_case and unicodedata.category(c).startswith("M")))
    assert FileStages(open_gguf(file)).ids(text, True) == by_llama_cpp(file, text)


def test_sentencepiece(tmp_path):
    special, raw = ["<unk>", "<s>", "</s>", "<|im_start|>"], [f"<0x{byte:02X}>" for byte in range(256)]
    splitter = tokenizers.pre_tokenizers.Metaspace()
    tokens, _ = trained(splitter, special_tokens=[*special, *raw], limit_alphabet=90)
    kinds = gguf.TokenType
    types = [kinds.UNKNOWN, *[kinds.CONTROL] * 3, *[kinds.BYTE] * 256, *[kinds.NORMAL] * (len(tokens) - 260)]
    ids = {token: number for number, token in enumerate(tokens)}
    merges = [(t[:n], t[n:]) for t in tokens[260:] for n in range(1, len(t)) if {t[:n], t[n:]} <= ids.keys()]
    source = tiny_folder(tmp_path / "source", vocab_size=len(tokens))
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, types)),
        "tokenizer.ggml.scores": [-float(number) for number in range(len(tokens))],
        **dict.fromkeys(["tokenizer.ggml.merges", "tokenizer.ggml.add_bos_token"]),
    }
    healthy = write_gguf(source, tmp_path / "a.gguf", metadata=metadata)
    no_space = write_gguf(
        source, tmp_path / "b.gguf", metadata={**metadata, "tokenizer.ggml.add_space_prefix": False}
    )
    for file in (healthy, no_space):
        assert FileStages(open_gguf(file)).ids(TEXT, True) == by_llama_cpp(file)

    own = transformers.LlamaTokenizer(ids, merges, add_bos_token=True, extra_special_tokens=special[3:])
    own.save_pretrained(source)
    report = stillsame.compare(source, healthy, checks=["tokenizer"])
    assert report.verdict == "same" and "adds a space before every text" in str(report)
    (finding,) = stillsame.compare(source, no_space, checks=["tokenizer"]).findings
    assert (finding.where, finding.confirmed) == ("tokenizer.add_space_prefix", True)
