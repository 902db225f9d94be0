"""Pretrained models against a copy that their own library saved, then with one line of it edited."""

from pathlib import Path

import pytest
import transformers

import stillsame

pytestmark = [pytest.mark.slow, pytest.mark.hub]


def resaved(model_class, processor_class):
    def save(name, folder):
        getattr(transformers, model_class).from_pretrained(name).save_pretrained(folder)
        getattr(transformers, processor_class).from_pretrained(name).save_pretrained(folder)

    return save


def save_sentences(name, folder):
    pytest.importorskip("sentence_transformers").SentenceTransformer(name, device="cpu").save(str(folder))


def save_timm(name, folder):
    timm = pytest.importorskip("timm")
    timm.models._hub.save_for_hf(
        timm.create_model(f"hf-hub:{name}", pretrained=True), folder, safe_serialization=True
    )


# By model: how it is saved, and the edits as (file, old text, new text, check, what the report must name).
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        resaved("AutoModelForCausalLM", "AutoTokenizer"),
        [
            ("chat_template.jinja", "a helpful", "an eager", "chat-template", "chat-template.chat_template"),
            (
                "tokenizer.json",
                '"content": "<reponame>"',
                '"content": "<repo>"',
                "tokenizer",
                "tokenizer.added_tokens",
            ),
            (
                "tokenizer_config.json",
                '"model_max_length": 8192',
                '"model_max_length": 512',
                "tokenizer",
                "tokenizer.model_max_length",
            ),
            (
                "generation_config.json",
                '"eos_token_id": 2',
                '"eos_token_id": 0',
                "generation-config",
                "generation-config.eos_token_id",
            ),
            ("config.json", '"rope_theta": 100000', '"rope_theta": 10000', "config", "rope_theta"),
        ],
    ),
    "sentence-transformers/all-MiniLM-L6-v2": (
        save_sentences,
        [
            ("1_Pooling/config.json", '"mean"', '"cls"', "postprocessing", "postprocessing.pooling_mode"),
            (
                "config_sentence_transformers.json",
                '"query": ""',
                '"query": "query: "',
                "postprocessing",
                "postprocessing.prompts",
            ),
            (
                "tokenizer_config.json",
                '"do_lower_case": true',
                '"do_lower_case": false',
                "tokenizer",
                "tokenizer.normalizer",
            ),
            ("tokenizer.json", '"zebra":', '"zebrax":', "tokenizer", "tokenizer.vocab"),
            (
                "sentence_bert_config.json",
                "{",
                '{"max_seq_length": 128,',
                "tokenizer",
                "tokenizer.model_max_length",
            ),
            (
                "modules.json",
                "base.modules.normalize.Normalize",
                'sentence_transformer.modules.dropout.Dropout", "path": "2_Dropout',
                "postprocessing",
                "postprocessing.normalize",
            ),
            ("config.json", '"layer_norm_eps": 1e-12', '"layer_norm_eps": 1e-5', "config", "layer_norm_eps"),
        ],
    ),
    "timm/resnet18.a1_in1k": (
        save_timm,
        [("config.json", '"bicubic"', '"bilinear"', "preprocessing", "preprocessing.interpolation")],
    ),
    "google/vit-base-patch16-224": (
        resaved("AutoModelForImageClassification", "AutoImageProcessor"),
        [
            (
                "preprocessor_config.json",
                '"resample": 2',
                '"resample": 3',
                "preprocessing",
                "preprocessing.resample",
            ),
            ("config.json", '"1": "goldfish', '"1": "carp', "postprocessing", "postprocessing.id2label"),
        ],
    ),
    "openai/whisper-tiny": (
        resaved("AutoModelForSpeechSeq2Seq", "AutoProcessor"),
        [
            ("processor_config.json", '"n_fft": 400', '"n_fft": 512', "preprocessing", "preprocessing.n_fft"),
            (
                "generation_config.json",
                '"max_length": 448',
                '"max_length": 64',
                "generation-config",
                "generation-config.max_length",
            ),
            (
                "tokenizer.json",
                '"content": "<|startoflm|>"',
                '"content": "<|lm|>"',
                "tokenizer",
                "tokenizer.added_tokens",
            ),
            ("tokenizer_config.json", "{", '{"padding_side": "left",', "tokenizer", "tokenizer.padding_side"),
            ("config.json", '"gelu"', '"relu"', "config", "activation_function"),
        ],
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.timm] * name.startswith("timm/")) for name in MODELS]
)
def test_a_copy_is_the_same_until_one_line_is_edited(name, tmp_path):
    save, edits = MODELS[name]
    save(name, tmp_path)
    report = stillsame.compare(f"hf:{name}", tmp_path)
    wrong = [] if report else [report]
    for file, old, new, check, named in edits:
        path = Path(tmp_path, file)
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new, 1))
        report = stillsame.compare(f"hf:{name}", tmp_path, checks=check)
        path.write_text(text)
        settings = (key for finding in report.findings for key in finding.evidence.get("settings", ()))
        if named not in (*(f.where for f in report.findings), *(key.rpartition(".")[2] for key in settings)):
            wrong.append(f"{file} with {new}: {report}")
    assert not wrong, "\n".join(map(str, wrong))
