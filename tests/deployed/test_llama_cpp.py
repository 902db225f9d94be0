"""GGUF files in the real llama.cpp. `python scripts/dev.py llama` installs it and runs these."""

import os
import signal

import pytest

import stillsame
from deployed.gguf_files import MODELS, SMOL, smol_folder, tiny_folder, write_gguf
from deployed.test_gguf_compare import LLAMA3_ROPE, NETWORK, YARN, faults_in
from stillsame.api import compare_gguf
from stillsame.backends.gguf.architectures import ARCHITECTURES
from stillsame.backends.gguf.engine import LlamaCpp

pytestmark = [
    pytest.mark.llama,
    pytest.mark.skipif(not LlamaCpp.is_installed(), reason="needs llama-cpp-python: scripts/dev.py llama"),
]


@pytest.mark.parametrize("model", [model for known in ARCHITECTURES.values() for model in known.model_types])
def test_the_engine_computes_what_the_twin_does(tiny, converted, model):
    assert ARCHITECTURES[MODELS[model][0]].model_types.count(model)
    for a, kind in ((tiny(model), "F16"), (converted(model), "Q4_K_M")):
        report = stillsame.compare(a, converted(model, kind), accept="quantisation", checks=NETWORK)
        assert report.verdict == "same" and "llama.cpp was run" in str(report), report


@pytest.mark.parametrize(
    "rope", [LLAMA3_ROPE, YARN, {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}]
)
def test_it_scales_rope_as_the_twin_does(tmp_path, rope):
    source = tiny_folder(tmp_path, rope_parameters=dict(rope))
    assert (
        stillsame.compare(source, write_gguf(source, tmp_path / "m.gguf"), checks=NETWORK).verdict == "same"
    )


def test_a_fault_of_the_file_is_not_blamed_on_the_engine(tiny, converted):
    report = stillsame.compare(tiny(), converted("llama", "Q8_0", ("rope-base", "qk-order")), checks=NETWORK)
    assert [kind for kind, *_ in faults_in(report)] == ["setting", "rotary-layout"]
    assert "llama.cpp was run" in str(report)


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        ("epsilon", "model.layers.0.input_layernorm"),
        ("rope-base", "model.layers.0.self_attn"),
        ("swapped", "model.layers.0.mlp.up_proj"),
    ],
)
def test_a_fault_of_the_engine_is_located(tiny, converted, monkeypatch, fault, where):
    """The engine is given a faulty file, so it computes something else than the healthy one states."""
    faulty = converted("llama", "Q4_K_M", fault)
    start = LlamaCpp.__init__
    monkeypatch.setattr(
        compare_gguf.LlamaCpp, "__init__", lambda self, _, threads: start(self, faulty, threads)
    )
    report = stillsame.compare(tiny(), converted("llama", "Q4_K_M"), checks=NETWORK)
    assert faults_in(report) == [("computation", where, True)]


def test_a_crash_or_a_refusal_is_a_message(tiny, converted, tmp_path, monkeypatch):
    unknown = write_gguf(tiny(), tmp_path / "m.gguf", metadata={"tokenizer.ggml.pre": "from-the-future"})
    report = stillsame.compare(tiny(), unknown)
    assert report.verdict == "inconclusive" and "unknown pre-tokenizer type" in str(report)

    call = LlamaCpp._call

    def crash(self, method, *arguments):
        call(self, "version")
        if method == "layers":
            os.kill(self._hosted._host._child.pid, signal.SIGABRT)
        return call(self, method, *arguments)

    monkeypatch.setattr(LlamaCpp, "_call", crash)
    report = stillsame.compare(tiny(), converted(), checks=NETWORK)
    assert report.verdict == "inconclusive" and "SIGABRT" in str(report)


def test_it_splits_the_texts_where_the_pre_tokenizer_is_not_rebuilt(tiny, tmp_path):
    file = write_gguf(tiny(), tmp_path / "m.gguf", metadata={"tokenizer.ggml.pre": "deepseek-coder"})
    report = stillsame.compare(tiny(), file, checks=["tokenizer"])
    assert faults_in(report) == [("tokenizer", "tokenizer.pre", True)]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_K_M"])
def test_smollm2(tmp_path, kind):
    report = stillsame.compare(
        f"hf:{SMOL}", write_gguf(smol_folder(), tmp_path / "m.gguf", kind), accept="quantisation"
    )
    assert report.verdict == "same" and "272 layers were judged" in str(report)
