"""Against the real llama-server, and in the slow tests against Ollama and `transformers serve`."""

import json
import os
import shutil
import subprocess
import sys

import httpx
import pytest
import transformers

import stillsame
from deployed.gguf_files import tiny_folder, write_gguf
from deployed.real_servers import free_port, llama_server, serving
from deployed.stand_ins import Engine, listening, words_folder
from stillsame.backends.servers.llama_cpp import precisions_of


def faults(report):
    return [(f.kind, f.where) for f in report.findings if f.kind != "quantisation"]


@pytest.fixture(scope="module")
def q8_0(converted):
    with llama_server(converted("llama", "Q8_0")) as address:
        yield address


@pytest.fixture(scope="module")
def words(tiny, tmp_path_factory):
    return words_folder(tiny(), tmp_path_factory.mktemp("words"))


def test_float16_is_rounding(tiny, converted):
    with llama_server(converted("qwen2", "F16")) as address:
        report = stillsame.compare(str(tiny("qwen2")), address)
    assert report.verdict == "same", report
    assert {check.name for check in report.checks if check.status != "skipped"} == {
        "tokenizer", "chat-template", "outputs", "repeat", "batch", "length",
    }  # fmt: skip


def test_quantisation_is_all_that_a_healthy_file_shows_on_either_side(tiny, q8_0):
    report = stillsame.compare(q8_0, str(tiny()), accept="quantisation")
    assert report.verdict == "same", report
    (finding,) = report.findings
    assert finding.message == "a is quantised to q8_0"
    assert 0 < finding.evidence["predictions"]["kl"] < 0.01


def test_sampling_defaults_need_a_model_that_states_some(tiny, q8_0):
    report = stillsame.compare(str(tiny()), q8_0, checks="generation-config")
    assert report.verdict == "inconclusive" and "asks for no sampling settings" in report.checks[0].reason


def test_the_rope_base_bos_template_and_splitting_are_each_named(tiny, converted):
    with llama_server(
        converted("qwen2", "Q8_0", ("rope-base", "added-bos", "template", "pre-tokenizer"))
    ) as address:
        report = stillsame.compare(str(tiny("qwen2")), address)
    assert sorted(faults(report)) == [
        ("chat-template", "chat-template.chat_template"),
        ("rotary-base", "model.rotary_emb"),
        ("tokenizer", "tokenizer.add_bos_token"),
        ("tokenizer", "tokenizer.splitting"),
    ], report


def test_queries_and_keys_in_another_order_are_placed_at_the_attention(tiny, converted):
    with llama_server(converted("llama", "Q8_0", "qk-order")) as address:
        report = stillsame.compare(str(tiny()), address, checks="outputs")
    assert faults(report) == [("rotary-layout", "model.layers.0.self_attn")], report


def test_swapped_tensors_are_found_and_no_layer_is_made_up(tiny, converted):
    with llama_server(converted("llama", "Q8_0", "swapped")) as address:
        report = stillsame.compare(str(tiny()), address, checks="outputs")
    assert [(f.kind, f.where) for f in report.findings] == [("unexplained", None)]


@pytest.mark.parametrize(
    ("kind", "verdict"), [("Q6_K", "same"), pytest.param("Q4_K_M", "inconclusive", marks=pytest.mark.slow)]
)
def test_a_k_quant_is_judged_unless_its_gap_would_hide_any_change(tiny, converted, kind, verdict):
    """With random weights, 4 bits change over half of the top-1 predictions."""
    with llama_server(converted("qwen2", kind)) as address:
        report = stillsame.compare(
            tiny("qwen2"), address, checks="outputs", precision=kind, accept="quantisation"
        )
    assert (faults(report), report.verdict) == ([], verdict), report
    assert (report.checks[0].resolution == 0.5) == (verdict == "same")


def test_a_server_may_split_text_as_tokenizer_json_states_or_as_transformers_does(tmp_path):
    source = tiny_folder(tmp_path, "qwen2")
    file = write_gguf(source, tmp_path / "model.gguf")
    for name, change in (
        ("config", {"model_type": "llama"}),
        ("tokenizer_config", {"tokenizer_class": "GPT2Tokenizer"}),
    ):
        path = source / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    loaded = Engine("vllm", None, transformers.AutoTokenizer.from_pretrained(source))
    for server, noted in ((llama_server(file), True), (listening(loaded), False)):
        with server as address:
            report = stillsame.compare(source, address, checks="tokenizer")
        assert (report.verdict, "The saved one was compared" in str(report.notes)) == ("same", noted), report


def test_sampling_defaults_count_where_the_model_states_its_own(tiny, q8_0):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    model.generation_config.update(do_sample=True, temperature=0.8, top_p=0.95)
    assert stillsame.compare(model, q8_0, checks="generation-config")
    model.generation_config.temperature = 0.6
    report = stillsame.compare(model, q8_0, checks="generation-config")
    assert faults(report) == [("generation-config", "generation-config.temperature")]


def test_traces_tell_other_kernels_from_another_setting(converted, q8_0, tmp_path):
    stillsame.record(q8_0, None, tmp_path / "old")
    with llama_server(converted("llama", "Q8_0"), "--flash-attn", "off") as address:
        stillsame.record(address, None, tmp_path / "new")
    report = stillsame.diff(tmp_path / "old", tmp_path / "new")
    assert (report.verdict, report.checks[2].name, report.checks[2].status) == (
        "same",
        "outputs",
        "rounding",
    ), report
    with llama_server(converted("llama", "Q8_0"), "--rope-freq-base", 1e4, "--top-k", 20) as address:
        stillsame.record(address, None, tmp_path / "new")
    report = stillsame.diff(tmp_path / "old", tmp_path / "new")
    assert faults(report) == [("unexplained", None), ("generation-config", "generation-config.top_k")]


def test_a_wrong_name_a_short_context_and_a_missing_key_are_errors(tiny, converted, q8_0, monkeypatch):
    with pytest.raises(stillsame.UsageError, match=r"has no model 'other'\. It serves 'model\.gguf'"):
        stillsame.compare(str(tiny()), f"{q8_0},model=other")
    monkeypatch.setenv("MY_KEY", "made-up-key")
    with llama_server(converted("llama", "Q8_0"), "--ctx-size", 256, "--api-key", "made-up-key") as address:
        with pytest.raises(stillsame.UsageError, match=r"401.*api_key_env"):
            stillsame.compare(str(tiny()), address)
        with pytest.raises(stillsame.UsageError, match=r"context of 256 tokens.*longer context"):
            stillsame.compare(str(tiny()), f"{address},api_key_env=MY_KEY", max_length=600)


@pytest.mark.parametrize(("pooling", "due"), [("mean", []), ("last", [("unexplained", None)])])
def test_embeddings(tiny, converted, tmp_path, pooling, due):
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    from sentence_transformers import SentenceTransformer

    layers = [modules.Transformer(str(tiny())), modules.Pooling(256, "mean"), modules.Normalize()]
    SentenceTransformer(modules=layers).save(str(tmp_path), create_model_card=False)
    with llama_server(converted("llama", "F16"), "--embeddings", "--pooling", pooling) as address:
        report = stillsame.compare(
            str(tmp_path), address, ["One text", "A second, and longer, text", "Three"]
        )
    assert (faults(report), report.verdict) == (due, "differs" if due else "same"), report


def test_check_generation_tells_a_quantised_engine_from_a_broken_one(tiny, converted, q8_0):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    spelled = transformers.AutoTokenizer.from_pretrained(tiny()).decode
    # llama-server fails on a text that ends within a character.
    banned = [token for token in range(model.config.vocab_size) if not spelled([token]).isascii()]

    def checked(address, **options):
        def generate(ids):
            body = {
                "prompt": ids,
                "n_predict": 96,
                "temperature": 0,
                "return_tokens": True,
                "cache_prompt": False,
                "logit_bias": [[token, False] for token in banned],
            }
            return ids + client.post(f"{address}/completion", json=body).json()["tokens"]

        return stillsame.check_generation(
            model, "The quick brown fox", generate=generate, temperature=0, suppress_tokens=banned, **options
        )

    with httpx.Client(trust_env=False, timeout=300, headers={"Connection": "close"}) as client:
        report = checked(q8_0)
        assert (report.verdict, "precision=" in str(report)) == ("inconclusive", True), report
        assert checked(q8_0, precision="q8_0")
        assert checked(q8_0, tolerance=0.05)
        with llama_server(converted("llama", "Q8_0"), "--rope-freq-base", 1e4) as broken:
            for options in ({}, {"precision": "q8_0"}, {"tolerance": 0.2}):
                assert [f.kind for f in checked(broken, **options).findings] == ["rotary-base"], options


@pytest.mark.parametrize(
    ("path", "bits", "due"),
    [("/q8_0/Smol-Q4_K_M-00001-of-00002.gguf", 6.2, ("q4_k_m",)), ("m.gguf", 16.0, ("f16", "bf16")),
     ("m-BF16.gguf", 16.0, ("bf16",)), ("m-f16.gguf", 5.0, ()), ("m-Q4_0.gguf", 32.0, ("f32",))],
)  # fmt: skip
def test_a_files_name_counts_only_where_its_size_bears_it_out(path, bits, due):
    assert precisions_of(path, bits) == due


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "due"), [(None, []), ("rope-base", ["rotary-base"])])
def test_ollama(words, tmp_path, fault, due):
    if (program := shutil.which("ollama")) is None:
        pytest.skip("needs ollama on the PATH: micromamba install -c conda-forge 'ollama=*=cpu*'")
    port, file = free_port(), write_gguf(words, tmp_path / "model.gguf", "Q8_0", fault)
    own = {
        "HOME": str(tmp_path),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "PATH": os.defpath,
    }
    (tmp_path / "Modelfile").write_text(f"FROM {file}\nPARAMETER num_thread 1\n")
    with serving([program, "serve"], port, "/api/version", env=own) as address:
        subprocess.run([program, "create", "tiny"], cwd=tmp_path, env=own, check=True, capture_output=True)
        report = stillsame.compare(words, address)
    assert [finding.kind for finding in report.findings] == [*due, "quantisation"], report


@pytest.mark.slow
def test_transformers_serve(words):
    for needed in ("fastapi", "uvicorn", "openai"):
        pytest.importorskip(needed, reason="needs: pip install 'transformers[serving]'")
    port, offline = free_port(), {**os.environ, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", words, "--dtype", "float32"]
    other = transformers.AutoModelForCausalLM.from_pretrained(
        words, rope_parameters={"rope_type": "default", "rope_theta": 1e4}
    )
    with serving([*command, "--host", "127.0.0.1", "--port", port], port, "/health", env=offline) as address:
        report = stillsame.compare(words, f"{address},model={words}")
        assert report.verdict == "same", report
        report = stillsame.compare(other, f"{address},model={words}", checks="outputs")
    assert faults(report) == [("rotary-base", "model.rotary_emb")], report
