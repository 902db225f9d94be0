"""GGUF files against their source and each other, with pip alone."""

import json
import subprocess

import gguf
import marks
import numpy as np
import pytest
import torch
import transformers

import stillsame
from deployed.gguf_files import (
    FAULTS,
    NAMED,
    SMOL,
    llama_program,
    smol_folder,
    tiny_folder,
    write_gguf,
)
from stillsame.backends.gguf.engine import LlamaCpp
from stillsame.cli import main

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
NETWORK = ["config", "weights", "outputs"]


@pytest.fixture(autouse=True)
def _without_the_engine(monkeypatch):
    monkeypatch.setattr(LlamaCpp, "is_installed", staticmethod(lambda: False))


def faults_in(report):
    return [(f.kind, f.where, f.confirmed) for f in report.findings if f.kind != "quantisation"]


def statuses(report):
    return {check.name: check.status for check in report.checks}


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_a_healthy_file_of_floats_is_the_same(tiny, converted, kind):
    report = stillsame.compare(tiny(), converted("llama", kind))
    due = "identical" if kind == "F32" else "rounding"
    stages = dict.fromkeys(["tokenizer", "chat-template", "config", "generation-config"], "identical")
    assert statuses(report) == {**stages, "weights": due, "outputs": due}
    assert report.verdict == "same" and "llama.cpp itself was not run" in str(report)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
@pytest.mark.parametrize("model", ["llama", "qwen3_moe"])
def test_a_healthy_quantised_file_gives_quantisation_alone(tiny, converted, model, kind):
    report = stillsame.compare(tiny(model), converted(model, kind), accept="quantisation")
    (finding,) = report.findings
    assert (report.verdict, finding.kind, finding.confirmed) == ("same", "quantisation", True)
    assert kind[:4] in finding.message and finding.evidence["costliest"][0]["tensor"] in finding.message
    assert finding.evidence["predictions"]["total"] == 256


def test_the_effect_is_that_of_the_weights_as_transformers_loads_them(tiny, converted):
    file, ids = converted("llama", "Q4_K_M"), torch.arange(3, 43)[None]
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = load(tiny()), load(file.parent, gguf_file=file.name, dtype=torch.float32)
    with torch.no_grad():
        p, q = (model(ids).logits[0].log_softmax(-1) for model in models)
    predictions = stillsame.compare(tiny(), file, ids).findings[0].evidence["predictions"]
    assert predictions["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-3)
    assert predictions["changed"] == (p.argmax(-1) != q.argmax(-1)).sum()


def test_tensors_are_ranked_by_their_share_of_the_kl(tiny, tmp_path):
    """Only two are quantised, so each share can be measured by quantising that one alone."""
    pair, plain = (
        ["blk.0.attn_v.weight", "blk.1.attn_q.weight"],
        write_gguf(tiny(), tmp_path / "plain.gguf", "F32"),
    )

    def quantising(*names):
        file = write_gguf(tiny(), tmp_path / "m.gguf", "F32", types=dict.fromkeys(names, "Q4_0"))
        return stillsame.compare(plain, file, checks=["outputs"]).findings[0].evidence

    alone = np.array([quantising(name)["predictions"]["kl"] for name in pair])
    shares = {entry["tensor"]: entry["share"] for entry in quantising(*pair)["costliest"]}
    assert [shares[name] for name in pair] == pytest.approx(alone / alone.sum(), abs=0.1)
    assert max(alone) > 2 * min(alone)


def test_a_pre_tokenizer_that_transformers_replaces_is_not_blamed_on_the_file(tmp_path):
    source = tiny_folder(tmp_path, "qwen2")
    file = write_gguf(source, tmp_path / "m.gguf")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps({**config, "model_type": "llama"}))
    config = json.loads((source / "tokenizer_config.json").read_text())
    (source / "tokenizer_config.json").write_text(json.dumps({**config, "tokenizer_class": "GPT2Tokenizer"}))
    report = stillsame.compare(source, file, checks=["tokenizer"])
    assert report.verdict == "same" and "a different pre-tokenizer than its tokenizer.json" in str(report)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("model", "kind"), [("llama", "Q8_0"), ("llama", "Q4_K_M"), ("qwen3", "Q4_K_M")])
def test_each_fault_is_named_beside_the_quantisation(tiny, converted, model, kind, fault):
    report = stillsame.compare(tiny(model), converted(model, kind, fault), accept="quantisation")
    assert faults_in(report) == [(*NAMED[fault], True)]
    assert report.verdict == "differs" and report.findings[0].evidence["predictions"]["kl"] > 0


def test_no_fault_hides_another_or_adds_to_the_quantisation(tiny, converted):
    report, healthy = (stillsame.compare(tiny(), converted("llama", "Q4_K_M", f)) for f in (FAULTS, None))
    assert set(faults_in(report)) == {(*named, True) for named in NAMED.values()}
    (quantisation,) = (finding for finding in report.findings if finding.kind == "quantisation")
    assert quantisation.evidence["predictions"] == healthy.findings[0].evidence["predictions"]


def test_the_fix_that_is_printed_works(tiny, tmp_path):
    file = write_gguf(tiny(), tmp_path / "model.gguf", fault="rope-base")
    (finding,) = stillsame.compare(tiny(), file).findings
    assert (finding.evidence["a"], finding.evidence["b"]) == (100_000, 10_000)
    command = finding.fix.partition("gguf-set-metadata ")[2].replace("FILE", str(file)).split()
    from gguf.scripts import gguf_set_metadata

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["gguf-set-metadata", "--force", *command])
        gguf_set_metadata.main()
    assert stillsame.compare(tiny(), file).verdict == "same"


def test_the_file_may_come_first(tiny, converted):
    report = stillsame.compare(converted("llama", "Q8_0", ("rope-base", "added-bos")), tiny())
    by_kind = {finding.kind: finding for finding in report.findings}
    assert by_kind["quantisation"].message.startswith("a is quantised")
    assert (by_kind["setting"].evidence["a"], by_kind["setting"].evidence["b"]) == (10_000, 100_000)
    assert "run a with --override-kv tokenizer.ggml.add_bos_token=bool:false" in by_kind["tokenizer"].fix


UP, NORM = "blk.1.ffn_up.weight", "blk.0.attn_norm.weight"


def nudged(values):
    return values + 0.01 * values.std() * np.random.default_rng(0).standard_normal(values.shape, np.float32)


@pytest.mark.parametrize(
    ("name", "change", "kind", "words"),
    [
        (UP, nudged, "parameter", "slightly different values"),  # a seventh of the quantiser's own error
        (UP, lambda values: values * 1.1, "parameter", "1.1 times as large"),
        (UP, lambda values: values * (np.arange(len(values)) != 300)[:, None], "parameter", "further off"),
        (NORM, lambda values: values + 1, "constant-offset", "too large by 1"),
        ("blk.0.attn_output.weight", np.transpose, "transposed-weights", "transposed"),
        ("output.weight", None, "swapped-weights", "no output.weight of its own"),
    ],
)
def test_a_changed_tensor_is_told_from_its_quantisation(tiny, tmp_path, name, change, kind, words):
    def edit(tensors):
        values = tensors.pop(name)
        if change:
            tensors[name] = change(values).astype(np.float32)

    report = stillsame.compare(
        tiny(), write_gguf(tiny(), tmp_path / "m.gguf", "Q4_K_M", edit=edit), checks=NETWORK
    )
    ((found, _, confirmed),) = faults_in(report)
    assert (found, confirmed, report.findings[0].evidence["tensors"]) == (kind, True, [name])
    assert words in report.findings[0].message


def test_overflow_and_lost_tensors_are_named(tiny, tmp_path):
    def edit(tensors):
        tensors[UP][5, 5] = np.inf
        del tensors["blk.0.attn_v.bias"]

    report = stillsame.compare(tiny("qwen2"), write_gguf(tiny("qwen2"), tmp_path / "m.gguf", edit=edit))
    assert faults_in(report) == [
        ("non-finite", "model.layers.1.mlp.up_proj.weight", True),
        ("missing-keys", "model.layers.0.self_attn.v_proj.bias", True),
    ]
    json.dumps(report.to_dict(), allow_nan=False)


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q2_K", "Q3_K_M", "Q6_K", "IQ4_XS", "IQ3_S"])
def test_no_quantiser_is_taken_for_a_fault_when_it_weighs_the_columns(converted, importance, tmp_path, kind):
    file = tmp_path / "m.gguf"
    command = [llama_program("llama-quantize"), "--imatrix", importance, converted(), file, kind, "1"]
    subprocess.run(command, check=True, capture_output=True)
    report = stillsame.compare(converted(), file, checks=["weights"])
    assert [finding.kind for finding in report.findings] == ["quantisation"]
    assert ("size of their error alone" in str(report)) == (kind == "IQ3_S")


@pytest.fixture(scope="module")
def importance(converted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("importance")
    (folder / "text").write_text("The quick brown fox paid 12 dollars. " * 30)
    options = ["-m", converted(), "-f", folder / "text", "-o", folder / "i.gguf", "-c", "64", "-t", "1"]
    subprocess.run([llama_program("llama-imatrix"), *options], check=True, capture_output=True)
    return folder / "i.gguf"


@pytest.mark.parametrize("model", ["gpt2", "gemma3_text", "gpt_neox", "mixtral"])
def test_the_converters_own_layouts_are_no_fault(tiny, converted, model):
    assert stillsame.compare(tiny(model), converted(model), checks=NETWORK).verdict == "same"


@pytest.mark.parametrize("rope", [LLAMA3_ROPE, YARN], ids=["llama3", "yarn"])
def test_rope_scaling_that_the_converter_lost_is_named(tmp_path, rope):
    source = tiny_folder(tmp_path / "source", rope_parameters=dict(rope))
    assert (
        stillsame.compare(source, write_gguf(source, tmp_path / "a.gguf"), checks=NETWORK).verdict == "same"
    )
    lost = {
        "metadata": {"{arch}.rope.scaling.factor": None},
        "edit": lambda t: t.pop("rope_freqs.weight", None),
    }
    report = stillsame.compare(source, write_gguf(source, tmp_path / "b.gguf", **lost), checks=NETWORK)
    assert faults_in(report) == [("setting", "config.rope_scaling", True)]


def test_what_llama_cpp_fixes_for_the_architecture_is_held_against_the_source(tiny, converted):
    report = stillsame.compare(f"{tiny()},hidden_act=gelu", converted(), checks=NETWORK)
    assert faults_in(report) == [("setting", "config.hidden_act", True)]
    source, file = f"{tiny('mistral')},sliding_window=100", converted("mistral")
    short, long = (stillsame.compare(source, file, torch.arange(n)[None], checks=NETWORK) for n in (99, 140))
    assert short.verdict == "same" and "longer ones may" in str(short)
    assert faults_in(long) == [("setting", "config.sliding_window", True)]


def test_an_end_token_that_the_file_lost_is_named(tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    source = tiny_folder(tmp_path / "source")
    model.generation_config.eos_token_id = [2, 300]
    model.generation_config.save_pretrained(source)
    stated = write_gguf(source, tmp_path / "a.gguf", metadata={"tokenizer.ggml.eot_token_id": 300})
    assert stillsame.compare(source, stated, checks=["generation-config"]).verdict == "same"
    (finding,) = stillsame.compare(source, write_gguf(source, tmp_path / "b.gguf")).findings
    assert finding.kind == "generation-config" and "runs on past 300" in finding.message


def test_a_lost_merge_and_swapped_tokens_are_found(tiny, converted, tmp_path):
    fields = gguf.GGUFReader(converted()).fields
    tokens, merges = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "merges"))
    tokens[-1], tokens[-2] = tokens[-2], tokens[-1]
    for key, values, place in (("merges", merges[:-1], "merges"), ("tokens", tokens, "vocab")):
        file = write_gguf(tiny(), tmp_path / "m.gguf", metadata={f"tokenizer.ggml.{key}": values})
        report = stillsame.compare(tiny(), file, checks=["tokenizer"])
        assert faults_in(report) == [("tokenizer", f"tokenizer.{place}", True)]


def test_what_could_not_be_compared_is_said_and_is_not_the_same(tiny, converted, tmp_path):
    report = stillsame.compare(tiny("olmo"), converted("olmo"))
    assert report.verdict == "inconclusive" and statuses(report)["tokenizer"] == "identical"
    assert "4 tensors could not be compared: blk.0.attn_q.weight" in str(report)
    broken = write_gguf(tiny("olmo"), tmp_path / "a.gguf", fault="rope-base", edit=lambda t: t[UP].fill(0))
    assert [kind for kind, *_ in faults_in(stillsame.compare(tiny("olmo"), broken))] == [
        "setting",
        "parameter",
    ]

    unknown = write_gguf(tiny(), tmp_path / "b.gguf", metadata={"tokenizer.ggml.pre": "kimi-k2"})
    report = stillsame.compare(tiny(), unknown)
    assert report.verdict == "inconclusive" and "'kimi-k2' is not one" in str(report)


def test_the_file_of_another_model_differs(tiny, converted):
    report = stillsame.compare(tiny("qwen3"), converted(), checks=NETWORK)
    assert report.findings[0].kind == "setting" and statuses(report)["outputs"] == "inconclusive"
    assert "general.architecture is llama in b" in str(report)


def test_two_files(converted):
    assert set(statuses(stillsame.compare(converted(), converted())).values()) == {"identical"}
    for a, b, coarser in (("F16", "Q4_K_M", "b"), ("Q4_K_M", "Q8_0", "a")):
        (finding,) = stillsame.compare(converted("llama", a), converted("llama", b)).findings
        assert finding.confirmed and finding.message.startswith(f"{coarser} is quantised to Q4_K")
    report = stillsame.compare(converted("llama", "Q8_0"), converted("llama", "Q4_K_M", FAULTS))
    found = faults_in(report)
    assert sorted(kind for kind, _, confirmed in found if confirmed) == sorted(k for k, _ in NAMED.values())
    assert ("swapped-weights", "blk.0.ffn_up.weight", True) in found


def test_a_model_in_memory_is_left_as_it_was_and_its_patches_count(tiny, converted):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    before = marks.of_model(model), marks.of_process()
    assert stillsame.compare(model, converted()).verdict == "same"
    assert (marks.of_model(model), marks.of_process()) == before
    model.model.layers[1].mlp.act_fn = torch.nn.ReLU()
    report = stillsame.compare(model, converted())
    assert report.verdict == "differs" and report.findings[0].where.startswith("model.layers.1.mlp")


def test_the_command_takes_texts_and_chats(tiny, converted, tmp_path, capsys):
    (tmp_path / "texts.txt").write_text("The quick fox\nA dog\n")
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "The dog"}]}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    chat = "<|im_start|>user\nThe dog<|im_end|>\n<|im_start|>assistant\n"
    for name, texts in (("texts.txt", ["The quick fox", "A dog"]), ("chats.jsonl", [chat])):
        targets = map(str, (tiny(), converted("llama", "Q8_0")))
        assert main(["compare", *targets, "--inputs", str(tmp_path / name), "--json"]) == 1
        (finding,) = json.loads(capsys.readouterr().out)["findings"]
        assert finding["evidence"]["predictions"]["total"] == sum(map(len, tokenizer(texts)["input_ids"]))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"inputs": torch.ones(1, 4)}, "integer input_ids"),
        ({"inputs": [[9999]]}, "the id 9999"),
        ({"inputs": [[5] * 2000]}, "over the limit of 1,024"),
        ({"tolerance": 0.1}, "needs no tolerance"),
        ({"gradients": True}, "with gradients"),
        ({"search": True}, "with the search"),
        ({"max_length": 64}, "with a maximum length"),
        ({"a": torch.nn.Linear(2, 2)}, "transformers model or another GGUF"),
    ],
)
def test_mistakes_in_the_call(converted, options, words):
    with pytest.raises(stillsame.UsageError, match=words):
        stillsame.compare(**{"a": converted(), "b": converted(), **options})


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(("kind", "faults"), [("F16", ()), ("Q8_0", ()), ("Q4_K_M", ()), ("Q4_K_M", FAULTS)])
def test_smollm2(tmp_path, kind, faults):
    file = write_gguf(smol_folder(), tmp_path / "smol.gguf", kind, faults)
    report = stillsame.compare(f"hf:{SMOL}", file, accept="quantisation")
    assert set(faults_in(report)) == {(*NAMED[fault], True) for fault in faults}
    assert report.verdict == ("differs" if faults else "same")


def test_a_setting_that_the_file_lacks_is_not_said_to_be_in_it(tiny, tmp_path):
    file = write_gguf(tiny(), tmp_path / "m.gguf", metadata={"{arch}.rope.freq_base": None})
    (finding,) = stillsame.compare(tiny(), file, checks=NETWORK).findings
    assert finding.confirmed and "b has no llama.rope.freq_base, so llama.cpp uses 10000" in finding.message
    assert "gguf-set-metadata" not in finding.fix


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q4_K_M", "Q6_K"])
def test_rows_in_an_order_that_no_rule_gives_are_named(tiny, tmp_path, kind):
    def shuffle(tensors):
        tensors["blk.1.attn_k.weight"] = np.random.default_rng(0).permutation(tensors["blk.1.attn_k.weight"])

    report = stillsame.compare(
        tiny(), write_gguf(tiny(), tmp_path / "m.gguf", kind, edit=shuffle), checks=NETWORK
    )
    assert faults_in(report) == [("permuted-weights", "model.layers.1.self_attn.k_proj.weight", True)]
    assert "head_count_kv" in report.findings[0].fix
